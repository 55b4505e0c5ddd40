"""Undoes what the `datasets` library does to rows when it gives them all one Arrow type.

Each object then has the keys of all the others, as nulls and in one order, and whole numbers become
floats where any other row has a fraction. A tool's schema says what its arguments were.
"""

from typing import Any

from turnax.experiments.data.tools import Json


def is_padded(value: Any) -> bool:
    """Whether a row has a null where no API or person puts one."""
    if isinstance(value, list):
        return any(map(is_padded, value))
    if not isinstance(value, dict):
        return False
    if value.get("role") == "user" and None in value.values():
        return True
    if value.get("type") in ("text", "object") and any(
        item is None and key not in ("default", "citations") for key, item in value.items()
    ):
        return True
    properties = value.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(is_padded(item) for key, item in value.items() if key not in ("arguments", "input"))


def unpadded(row: Json, tools: list[Json]) -> Json:
    """`tools` are the row's schemas."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restore, value))
        if not isinstance(value, dict):
            return value
        restored = {key: restore(item) for key, item in value.items() if item is not None}
        if value.get("default", 0) is None and _allows_null(value):
            restored = {key: restored.get(key) for key in value if key in {*restored, "default"}}
        if isinstance(properties := restored.get("properties"), dict):
            restored["properties"] = _required_first(properties, restored)
        if isinstance(name := value.get("name"), str) and name in schemas:
            for key in restored.keys() & {"arguments", "args", "input"}:
                restored[key] = _arguments(value[key], restore(schemas[name]))
        return restored

    return dict(restore(row))


def _arguments(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if isinstance(value, list):
        return [_arguments(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        key: _arguments(item, properties.get(key))
        for key, item in _required_first(value, schema).items()
        if item is not None or key in _required(schema)
    }


def _required_first(value: Json, schema: Json) -> Json:
    """The order of keys is lost, and this is the likeliest."""
    return {key: value[key] for key in _required(schema) if key in value} | value


def _required(schema: Json) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _allows_null(schema: Json) -> bool:
    types = [schema.get("type"), schema.get("anyOf")]
    return bool(schema.get("nullable")) or "'null'" in str(types)
