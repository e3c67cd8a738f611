"""The ``sim`` section."""

import ctypes
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator, model_validator

from npu_strategy._config import values
from npu_strategy._config.devices import MAX_DEVICES
from npu_strategy._config.section import Parsed, Section, Whole, seconds

FIRST_GENERATION = tuple(f"Ascend910{model}" for model in ("A", "B", "ProA", "ProB", "PremiumA"))
CHIPS = (
    *FIRST_GENERATION,
    *(f"Ascend910B{model}" for model in ("1", "2", "2C", "3", "4", "4-1")),
    *(f"Ascend910_93{model}" for model in ("62", "63", "72", "81", "82", "91", "92")),
    "Ascend950PR_9599",
    "Ascend950DT_9591",
)
_SIMULATOR = Path(__file__).parents[1] / "_lib/sim/libnpusim.so"


def _chip(value: object) -> str:
    name = values.text(value, "a chip such as Ascend910B2")
    if name[:1].isdigit():
        name = f"Ascend{name}"
    # The 950 family has dozens of model numbers, all of which behave alike here.
    if match := re.fullmatch(r"ascend950(pr|dt)(95[0-9a-z]{2,3})", values.squash(name)):
        family = match[1].upper()
        return f"Ascend950{family}_{match[2].replace('a', 'A')}"
    return values.choice(name, CHIPS)


def _function(value: object) -> str:
    if value == "*":
        return "*"
    name = values.symbol(value)
    if not (name.startswith(("acl", "Hccl")) and hasattr(ctypes.CDLL(str(_SIMULATOR)), name)):
        raise ValueError(f"the simulator has no ACL or HCCL function {name}; check its spelling")
    return name


class Fault(Section):
    """Fails or delays calls of one ACL or HCCL function."""

    function: Annotated[str, Parsed(_function, type="string")] = Field(
        description="Its C name, such as aclrtMalloc; '*' is every function."
    )
    nth: Annotated[int, Field(ge=1, le=2**31 - 1), Whole] = Field(
        default=1, description="The first call affected."
    )
    count: Annotated[int, Field(ge=0, le=2**31 - 1), Whole] = Field(
        default=1, description="How many calls are affected; 0 is all from then on."
    )
    code: Annotated[int, Field(ge=0, le=2**31 - 1), Whole] = Field(
        default=0, description="The error code returned."
    )
    delay: Annotated[float, seconds(0, 3600, "us")] = Field(
        default=0.0, description="Such as 50ms."
    )

    @model_validator(mode="after")
    def _have_an_effect(self) -> "Fault":
        if not self.code and not self.delay:
            raise ValueError("this fault does nothing; give it a code or a delay")
        return self


class Sim(Section):
    """The simulated machine, for runtime sim."""

    devices: Annotated[int, Field(ge=1, le=MAX_DEVICES), Whole] = Field(
        default=4, description="How many it has."
    )
    memory: Annotated[int, Parsed(values.size, type=["integer", "string"])] = Field(
        default=8 << 30,
        description="The capacity of each device, such as 8GiB (GB is read as GiB).",
    )
    chip: Annotated[str, Parsed(_chip, type="string", examples=list(CHIPS))] = Field(
        default="Ascend910B2", description="The chip whose rules apply."
    )
    jitter: Annotated[float, seconds(0, 10, "us")] | None = Field(
        default=None,
        description="Delays each queued task by a random time up to this, such as 200us.",
    )
    seed: Annotated[int, Field(ge=0, le=2**63 - 1), Whole] | None = Field(
        default=None, description="The seed of the jitter."
    )
    kernel_timeout: Annotated[float, seconds(0.001, 86400, "ms")] | None = Field(
        default=None, description="How long a kernel waits for its stream; 120s by default."
    )
    faults: tuple[Fault, ...] = Field(default=(), description="Calls to fail or delay.")

    @field_validator("faults", mode="before")
    @classmethod
    def _take_one_or_many(cls, value: object) -> object:
        return value if isinstance(value, list | tuple) else [value]
