"""What every section of the schema shares, and the field types that it is written in."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic import WithJsonSchema as WrittenAs
from pydantic_core import CoreSchema

from npu_strategy.config import values


class SettingError(ValueError):
    """A fault that a section finds in the setting at ``keys``, relative to itself."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    """Keys may come in any case, with any separator; an empty value means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    shorthand: ClassVar[str | None] = None
    """The key that a bare scalar in place of the section sets."""

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, data: object) -> object:
        if isinstance(data, cls):
            return data
        if isinstance(data, str) and cls.shorthand:
            return {cls.shorthand: data}
        if not isinstance(data, Mapping):
            example = next(iter(cls.model_fields))
            raise ValueError(f"expected settings such as '{example}: ...', got {values.show(data)}")
        names = {values.squash(name): name for name in cls.model_fields}
        spelt: dict[str, object] = {}
        for key, value in data.items():
            name = names.get(values.squash(str(key)), str(key))
            if name in spelt:
                raise SettingError("this key is given twice; keep one", name)
            spelt[name] = value
        return {
            name: value
            for name, value in spelt.items()
            if name not in cls.model_fields or not _is_blank(value)
        }


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Parsed:
    """Field metadata: ``parse`` makes the value, and ``written`` tells editors what it takes."""

    def __init__(self, parse: Callable[[object], object], **written: object) -> None:
        self._validator = BeforeValidator(lambda value: parse(value))
        self._written = WrittenAs(written, mode="validation")

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return self._validator.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return dict(self._written.__get_pydantic_json_schema__(schema, handler))


def one_of(*names: str) -> Parsed:
    return Parsed(partial(values.choice, names=names), enum=list(names))


def between(low: int, high: int) -> Parsed:
    parse = partial(values.integer, low=low, high=high)
    return Parsed(parse, type="integer", minimum=low, maximum=high)


def mebibytes_from(low: int) -> Parsed:
    return Parsed(partial(values.mebibytes, low=low), type=["integer", "string"])


def seconds(low: float, high: float, step: str) -> Parsed:
    parse = partial(values.duration, low=low, high=high, step=step)
    return Parsed(parse, type=["number", "string"])


Flag = Annotated[bool, Parsed(values.boolean, type="boolean")]
Symbol = Annotated[str, Parsed(values.symbol, type="string")]
