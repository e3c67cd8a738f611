"""Single values, as people write them.

A file's scalars arrive as text and a mapping's as Python objects; each parser takes both, and
raises ``ValueError`` with the cause and the fix.
"""

import difflib
import os
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

MIB = 1 << 20
#: Characters of no width, which text picks up when it is pasted.
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"), "")

_NUMBER: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(ge=0, le=10**30)])
_DASHES = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")

# Device memory is sold and reported in powers of two, so GB and GiB are one unit here.
_BYTES_IN = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS_IN = {
    name: Fraction(seconds)
    for names, seconds in {
        "us μs usec microsecond microseconds": "1e-6",
        "ms msec millisecond milliseconds": "1e-3",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
    }.items()
    for name in names.split()
}


class Unquoted(str):
    """A scalar that stood without quotes in a file, and so may mean a number or a boolean."""

    __slots__ = ()


def show(value: object) -> str:
    """A value as an error message quotes it."""
    if isinstance(value, Mapping):
        return "a section"
    if isinstance(value, list | tuple):
        return "a list"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def squash(name: str) -> str:
    """What is left of a name without its case and separators."""
    return re.sub(r"[-_\s\ufeff\u200b]", "", name).casefold()


def nearest(word: str, names: Iterable[str], likeness: float = 0.6) -> str | None:
    """Return the name that `word` is most likely a misspelling of, if any is close."""
    by_squashed = {squash(name): name for name in names}
    matches = difflib.get_close_matches(squash(word[:100]), by_squashed, n=1, cutoff=likeness)
    return by_squashed[matches[0]] if matches else None


def text(value: object, expected: str) -> str:
    """A scalar as text, with full-width characters and typographic dashes made plain."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected {expected}, got {show(value)}")
    return " ".join(
        unicodedata.normalize("NFKC", str(value)).translate(_DASHES | INVISIBLE).split()
    )


def choice(value: object, names: Iterable[str]) -> str:
    names = list(names)
    listed = ", ".join(names)
    word = text(value, f"one of {listed}")
    for name in names:
        if squash(name) == squash(word):
            return name
    guess = nearest(word, names)
    hint = f"; did you mean '{guess}'?" if guess else ""
    raise ValueError(f"{show(value)} is not one of {listed}{hint}")


def number(value: object, expected: str = "a whole number", unit: str = "") -> Decimal:
    """The non-negative number that stands before `unit`."""
    word = text(value, expected).lower()
    try:
        return _NUMBER.validate_python(word.removesuffix(unit)).normalize()
    except ValidationError:
        hint = "; write a decimal point and no commas" if re.match(r"\d+,\d", word) else ""
        raise ValueError(f"expected {expected}, got {show(value)}{hint}") from None


def quantity(value: object, expected: str) -> tuple[Fraction, str]:
    """A non-negative number and the unit after it, in lower case."""
    word = text(value, expected).lower()
    unit = word[len(word.rstrip(f"{string.ascii_lowercase}μ%")) :]
    return Fraction(number(value, expected, unit)), unit


def fraction(value: object) -> float:
    expected = "a fraction above 0 and up to 1, such as 0.8 or 80%"
    amount, unit = quantity(value, expected)
    share = round(amount / 100 if unit == "%" else amount, 9)
    if unit not in ("", "%") or not 0 < share <= 1:
        raise ValueError(f"expected {expected}, got {show(value)}")
    return float(share)


def size(value: object) -> int:
    """Read a size in bytes. Anything under 1 MiB is refused, as a unit was probably forgotten."""
    amount, unit = quantity(value, "a size such as 8GiB")
    if unit not in _BYTES_IN:
        raise ValueError(f"unknown unit in {show(value)}; use MiB, GiB or TiB (GB is read as GiB)")
    total = int(amount * _BYTES_IN[unit])
    if not MIB <= total <= 1 << 40:
        hint = "" if unit else "; a bare number counts bytes, so add a unit, as in 8GiB"
        raise ValueError(f"{show(value)} is not between 1MiB and 1TiB{hint}")
    return total


def mebibytes(value: object, low: int) -> int:
    """Whole MiB, for the settings that the vendor counts so. A bare number is MiB."""
    amount, unit = quantity(value, "a size such as 200MiB")
    count = Fraction(size(value), MIB) if unit else amount
    if count.denominator != 1 or not low <= count <= MIB:
        raise ValueError(f"expected a whole number of MiB from {low} to {MIB}, got {show(value)}")
    return int(count)


def format_size(count: int) -> str:
    """The exact size in the largest unit that divides it."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count and count % (1 << power) == 0:
            return f"{count >> power}{unit}"
    return f"{count}B"


def duration(value: object, low: float, high: float, step: str) -> float:
    """Seconds, from ``90``, ``30min`` or ``1h 30min``; a whole number of the unit ``step``."""
    expected = "a duration such as 120s or 30min"
    if isinstance(value, timedelta):
        value = value.total_seconds()
    parts = re.split(r"(?<=[a-df-zμ]) ?(?=[0-9])", text(value, expected).lower(), maxsplit=4)
    total = Fraction()
    for part in parts:
        amount, unit = quantity(part if len(parts) > 1 else value, expected)
        if unit not in _SECONDS_IN and (unit or len(parts) > 1):
            raise ValueError(f"expected {expected}, got {show(value)}; units are us, ms, s, min, h")
        total += amount * _SECONDS_IN[unit or "s"]
    if not low <= float(total) <= high:
        raise ValueError(f"{show(value)} is not between {low} and {high} seconds")
    if total % _SECONDS_IN[step]:
        raise ValueError(f"{show(value)} is finer than 1{step}, the step of this setting")
    return float(total)


def symbol(value: object) -> str:
    name = text(value, "the name of a C function")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,255}", name):
        raise ValueError(f"expected the name of a C function, got {show(value)}")
    return name


def path(value: object, directory: Path) -> Path:
    """An absolute path, with ``~``, ``$VAR`` and ``${VAR}`` expanded."""
    if isinstance(value, Path) and value.is_absolute():
        return value
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"expected a path, got {show(value)}")
    written = os.fsdecode(value).strip()
    if "\0" in written or len(written) > 4096:
        raise ValueError(f"{show(written)} cannot be a path")

    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise ValueError(f"{show(written)} uses ${name}, which is not set")
        return os.environ[name]

    try:
        return directory / Path(re.sub(r"\$\{(\w+)\}|\$(\w+)", variable, written)).expanduser()
    except RuntimeError:
        raise ValueError(f"{show(written)} names a home directory that does not exist") from None
