"""The JSON Schema that editors complete and check a file with."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import NullableSchema

from npu_strategy.config.schema import Config


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def nullable_schema(self, schema: NullableSchema) -> dict[str, Any]:
        written = self.generate_inner(schema["schema"])
        if "enum" in written:
            return written | {"enum": [*written["enum"], None]}
        types = written["type"]
        return written | {"type": [*([types] if isinstance(types, str) else types), "null"]}


def json_schema() -> dict[str, Any]:
    """Describes the usual spellings. The loader takes more, such as keys in any letter case."""
    schema = Config.model_json_schema(schema_generator=_Generator)
    for name, info in Config.model_fields.items():
        section = schema["$defs"].get(getattr(info.annotation, "__name__", None))
        if section is None:
            continue
        section["type"] = ["object", "null"]
        if shorthand := getattr(info.annotation, "shorthand", None):
            names = {"enum": section["properties"][shorthand]["enum"]}
            schema["properties"][name] = {"anyOf": [schema["properties"][name], names]}
    return {"$schema": _Generator.schema_dialect, **schema}
