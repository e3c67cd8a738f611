"""The ``hccl`` section. A setting that is left out keeps CANN's default."""

import ipaddress
import re
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, model_validator

from npu_strategy._config import values
from npu_strategy._config.section import (
    Parsed,
    Section,
    SettingError,
    Whole,
    mebibytes_from,
    seconds,
)


def _exec_timeout(value: object) -> float:
    if isinstance(value, str) and values.squash(value) == "never":
        return 0
    return values.duration(value, 0, 2**31 - 1, "s")


def _deterministic(value: object) -> bool | str:
    word = values.text(value, "true, false or strict")
    try:
        return TypeAdapter(bool).validate_python(word)
    except ValueError:
        return values.choice(value, ("true", "false", "strict"))


def _joined(value: object, expected: str) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    return re.sub(r" ?([-,]) ?", r"\1", ",".join(values.text(item, expected) for item in items))


def _interface(value: object) -> str:
    expected = "interface names such as eth0, =eth0 (exactly) or ^docker (any but)"
    names = _joined(value, expected)
    if not re.fullmatch(r"\^?=?[\w.:@-]{1,15}(,[\w.:@-]{1,15})*", names, re.ASCII):
        raise ValueError(f"expected {expected}, got {values.show(names)}")
    return names


def _address(value: object) -> str:
    return str(ipaddress.ip_address(values.text(value, "an IP address")[:100]))


def _ports(value: object) -> str:
    expected = "auto, or ports such as 60000-60050"
    written = _joined(value, expected).lower()
    if written == "auto":
        return written
    spans = []
    for item in written.split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", item)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
            raise ValueError(f"expected {expected}, up to 65535, got {values.show(item)}")
        spans.append((int(match[1]), int(match[2] or match[1])))
    spans.sort()
    for (_, end), (start, _) in pairwise(spans):
        if start <= end:
            raise ValueError(f"port {start} is listed twice; ranges may not overlap")
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in spans)


def _checks(value: object) -> tuple[str, ...]:
    listed = _joined(value, f"some of {', '.join(CHECKS)}")
    return tuple(values.choice(name, CHECKS) for name in listed.split(",") if name)


#: What the ranks of several hosts check before HCCL starts.
CHECKS = ("versions", "chip", "devices", "settings", "network", "rank_table")
_Checks = Annotated[
    tuple[str, ...], Parsed(_checks, type=["array", "string"], items={"enum": list(CHECKS)})
]
_Ports = Annotated[str, Parsed(_ports, type=["string", "integer", "array"])]


class Hccl(Section):
    """The collective library's time-outs, buffers and network."""

    connect_timeout: Annotated[int, seconds(120, 7200, "s")] | None = Field(
        default=None, description="How long ranks wait to meet: 120s to 2h."
    )
    exec_timeout: Annotated[int, Parsed(_exec_timeout, type=["number", "string"])] | None = Field(
        default=None,
        description="How long a collective waits for its peers; 0 or never is for ever.",
    )
    buffer_size: Annotated[int, mebibytes_from(1)] | None = Field(
        default=None, description="In MiB. Each communicator takes twice this on each device."
    )
    deterministic: (
        Annotated[bool | Literal["strict"], Parsed(_deterministic, enum=[True, False, "strict"])]
        | None
    ) = Field(default=None, description="Reduce in a fixed order.")
    interface: Annotated[str, Parsed(_interface, type=["string", "array"])] | None = Field(
        default=None,
        description="The host's network interface, by prefix; =eth0 is exact, ^eth excludes.",
    )
    address: Annotated[str, Parsed(_address, type="string")] | None = Field(
        default=None, description="The host's IP address, in place of an interface."
    )
    base_port: Annotated[int, Field(ge=1024, le=65520), Whole] | None = Field(
        default=None, description="The first of 32 host ports, in place of host_ports."
    )
    host_ports: _Ports | None = Field(default=None, description="Host ports: 61000-61050, or auto.")
    device_ports: _Ports | None = Field(
        default=None, description="Ports on the NPUs' own interfaces."
    )
    warn_only: _Checks | None = Field(
        default=None, description="The checks before HCCL starts that are only to warn."
    )

    @model_validator(mode="after")
    def _refuse_clashes(self) -> "Hccl":
        for ignored, winner in OUTRANKED.items():
            if getattr(self, ignored) and getattr(self, winner):
                raise SettingError(f"HCCL ignores it when {winner} is set; remove one", ignored)
        return self


OUTRANKED = {"interface": "address", "base_port": "host_ports"}
