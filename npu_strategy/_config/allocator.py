"""The ``allocator`` section."""

import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from npu_strategy._config import values
from npu_strategy._config.section import (
    Flag,
    Parsed,
    Section,
    SettingError,
    Symbol,
    Whole,
    mebibytes_from,
    one_of,
)
from npu_strategy.errors import ConfigError


@dataclass(frozen=True)
class Limit:
    """A cap on each device's memory: ``size`` in bytes, or else a ``fraction`` of the device."""

    size: int | None = None
    fraction: float = 1.0

    def bytes(self, capacity: int) -> int:
        """The cap on a device of ``capacity`` bytes."""
        if self.size is None:
            return int(Fraction(str(self.fraction)) * capacity)
        if self.size > capacity:
            raise ConfigError(
                f"allocator.limit is {self}, but the device has {values.format_size(capacity)}; "
                "lower it, or give a share such as 80%"
            )
        return self.size

    def __str__(self) -> str:
        return values.format_size(self.size) if self.size else f"{self.fraction * 100:g}%"


def _limit(value: object) -> Limit:
    if isinstance(value, Limit):
        return value
    number, unit = values.quantity(value, "a size such as 6GiB, or a share such as 80% or 0.8")
    if unit == "%" or (not unit and number <= 1):
        return Limit(fraction=values.fraction(value))
    if not unit and number < values.MIB:
        raise ValueError(f"{values.show(value)} needs a unit, as in {value}GiB or {value}%")
    return Limit(size=values.size(value))


def _library(value: object, info: ValidationInfo) -> Path:
    return values.path(value, (info.context or {}).get("directory") or Path.cwd())


def _threshold(value: object) -> float:
    if (share := values.fraction(value)) == 1:
        raise ValueError("must be below 100%")
    return share


def _divisions(value: object) -> str:
    """A power of two, or one for each size in MiB: ``[256:1,512:2,>:4]``."""
    expected = "a power of two, or a list such as '[256:1,512:2,>:4]'"
    if isinstance(value, dict):
        value = [f"{bound}:{count}" for bound, count in value.items()]
    if isinstance(value, list | tuple):
        value = f"[{','.join(values.text(item, expected) for item in value)}]"
    word = values.text(value, expected).replace(" ", "")
    step = r"([0-9]{1,6}|>):[0-9]{1,4}"
    well_formed = re.fullmatch(rf"[0-9]{{1,4}}|\[{step}(,{step})*\]", word)
    if not well_formed or any(int(n).bit_count() != 1 for n in re.findall("[0-9]+", word)):
        raise ValueError(f"expected {expected}, got {values.show(word)}")
    return word


def _page_size(value: object) -> str:
    if values.size(value) != 1 << 30:
        raise ValueError(f"the only page size that can be chosen is 1GiB, got {values.show(value)}")
    return "1g"


_LimitField = Annotated[
    Limit,
    Parsed(_limit, type=["number", "string"]),
    PlainSerializer(lambda limit: limit.size or limit.fraction),
]
_Library = Annotated[Path, BeforeValidator(_library), WithJsonSchema({"type": "string"})]
_Mebibytes = Annotated[int, mebibytes_from(1)]

PLUGIN_KEYS = (
    *("library", "alloc", "free"),
    *("init", "reset", "memory_fraction", "base_alloc", "reset_peak"),
)


class Allocator(Section):
    """Where device memory comes from."""

    shorthand = "kind"

    kind: Annotated[
        Literal["caching", "direct", "arena", "plugin"],
        one_of("caching", "direct", "arena", "plugin"),
    ] = Field(default="caching", description="The allocator.")
    limit: _LimitField | None = Field(
        default=None,
        description="A cap for each device: 6GiB (GB is read as GiB), 80% or 0.8. "
        "An arena reserves this much.",
    )

    library: _Library | None = Field(default=None, description="plugin: the shared library.")
    alloc: Symbol | None = Field(
        default=None, description="plugin: void *(size_t, int, aclrtStream)."
    )
    free: Symbol | None = Field(
        default=None, description="plugin: void (void *, size_t, int, aclrtStream)."
    )
    init: Symbol | None = Field(default=None, description="plugin: void (int device_count).")
    reset: Symbol | None = Field(
        default=None, description="plugin: void (bool), to empty its cache."
    )
    memory_fraction: Symbol | None = Field(
        default=None, description="plugin: void (double, int device)."
    )
    base_alloc: Symbol | None = Field(default=None, description="plugin: void *(void *, size_t *).")
    reset_peak: Symbol | None = Field(default=None, description="plugin: void (int8_t device).")

    # The rest tune torch_npu's caching allocator, under their names in PYTORCH_NPU_ALLOC_CONF.
    expandable_segments: Flag | None = None
    max_split_size_mb: Annotated[int, mebibytes_from(21)] | None = None
    max_non_split_rounding_mb: _Mebibytes | None = None
    garbage_collection_threshold: (
        Annotated[float, Parsed(_threshold, type=["number", "string"])] | None
    ) = None
    roundup_power2_divisions: (
        Annotated[str, Parsed(_divisions, type=["integer", "string", "array", "object"])] | None
    ) = None
    base_addr_aligned_kb: Annotated[int, Field(ge=0, le=16), Whole] | None = None
    page_size: Annotated[str, Parsed(_page_size, type="string")] | None = None
    segment_size_mb: Annotated[int, Field(ge=20, le=512), Whole] | None = None
    large_segment_size_mb: Annotated[int, mebibytes_from(11)] | None = None
    multi_stream_lazy_reclaim: Flag | None = None
    throw_on_npumalloc_oom: Flag | None = None
    release_lock_on_npumalloc: Flag | None = None
    pinned_use_background_threads: Flag | None = None
    pin_memory_expandable_segments: Flag | None = None
    pinned_mem_register: Flag | None = None
    pinned_reserve_segment_size_mb: _Mebibytes | None = None
    pinned_max_round_threshold_mb: _Mebibytes | None = None
    pinned_max_cached_size_mb: _Mebibytes | None = None

    def tuning(self) -> dict[str, str]:
        """The entries of PYTORCH_NPU_ALLOC_CONF."""
        return {key: str(value) for key in TUNING_KEYS if (value := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _fit_the_kind(self) -> "Allocator":
        for kind, keys in (("plugin", PLUGIN_KEYS), ("caching", TUNING_KEYS)):
            for key in keys:
                if self.kind != kind and getattr(self, key) is not None:
                    message = f"is for kind '{kind}', and the kind is '{self.kind}'; change one"
                    raise SettingError(message, key)
        if self.kind == "arena" and self.limit is None:
            raise SettingError("an arena needs its size; add 'limit: 6GiB' or 'limit: 80%'", "kind")
        missing = [key for key in ("library", "alloc", "free") if getattr(self, key) is None]
        if self.kind == "plugin" and missing:
            raise SettingError(f"a plug-in also needs: {', '.join(missing)}", "kind")
        return self

    @model_validator(mode="after")
    def _refuse_clashes(self) -> "Allocator":
        for key, other in _EXCLUSIVE:
            if getattr(self, key) and getattr(self, other):
                raise SettingError(f"cannot be combined with {other}; remove one", key)
        if (self.max_split_size_mb or values.MIB) < (self.large_segment_size_mb or 0):
            raise SettingError("must be at least large_segment_size_mb", "max_split_size_mb")
        return self

    def idle_settings(self) -> dict[str, str]:
        """Each setting that torch_npu accepts and ignores, with the one that it waits for."""
        return {
            key: needed
            for key, needed in _NEEDS.items()
            if getattr(self, key) is not None and not getattr(self, needed)
        }


TUNING_KEYS = tuple(k for k in Allocator.model_fields if k not in ("kind", "limit", *PLUGIN_KEYS))

_EXCLUSIVE = (
    ("max_split_size_mb", "expandable_segments"),
    ("garbage_collection_threshold", "expandable_segments"),
    ("pinned_mem_register", "pin_memory_expandable_segments"),
)
_NEEDS = {
    "base_addr_aligned_kb": "expandable_segments",
    "segment_size_mb": "expandable_segments",
    "max_non_split_rounding_mb": "max_split_size_mb",
    "garbage_collection_threshold": "limit",
}
