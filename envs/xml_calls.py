"""Reads the tool calls that Qwen3.5 writes, in which every argument is plain text.

    <function=weather>
    <parameter=days>
    3
    </parameter>
    </function>

Only the tool's schema can say whether that is a number or a string.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from turnax.envs import strict_json

Schemas = Sequence[Mapping[str, Any]]  # of tools, as OpenAI's API has them

FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")

_END_FUNCTION = re.compile(r"\s*</function>\s*")
# A value is not escaped, so it ends only at a closing tag that the call's next part follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_MOST_DEPTH = 8  # of references and unions


def read_function(text: str, at: int, schemas: Schemas) -> tuple[str, dict[str, Any], int]:
    """Returns a call's name, its arguments and where it ends, or raises `ValueError`."""
    if not (function := FUNCTION.match(text, at)):
        raise ValueError("expected a function")
    name, at = function[1].strip(), function.end()
    tools = (schema.get("function", schema) for schema in schemas)
    parameters = next((tool.get("parameters") for tool in tools if tool.get("name") == name), None)
    arguments: dict[str, Any] = {}
    while parameter := _PARAMETER.match(text, at):
        key, at = parameter[1].strip(), parameter.end()
        if key in arguments:
            raise ValueError(f"{key} comes twice")
        arguments[key] = _typed(parameter[2], _types_of(key, parameters))
    if not (end := _END_FUNCTION.match(text, at)):
        raise ValueError("expected </function>")
    return name, arguments, end.end()


def _typed(text: str, types: set[str]) -> Any:
    """Reads the text as JSON if that gives one of these types. Otherwise it stays text."""
    with contextlib.suppress(ValueError):
        value = strict_json.loads(_PYTHON_WORDS.get(text.strip(), text))
        if not isinstance(value, str) and _TYPES[type(value)] & types:
            return value
    return text


def _types_of(key: str, parameters: Any) -> set[str]:
    """Lists the JSON types that an argument may have. One that no schema declares has none."""

    def allowed(schema: Any, depth: int) -> set[str]:
        if not isinstance(schema, Mapping) or depth > _MOST_DEPTH:
            return set[str]().union(*_TYPES.values()) if schema is True else set()
        if isinstance(kinds := schema.get("type"), str | list):
            return set(map(str, kinds)) if isinstance(kinds, list) else {kinds}
        if values := _listed(schema, "enum") or ([schema["const"]] if "const" in schema else []):
            return set[str]().union(*(_TYPES.get(type(value), ()) for value in values))
        if isinstance(reference := schema.get("$ref"), str):
            return allowed(_inside(parameters, reference.split("/")[1:]), depth + 1)
        options = _listed(schema, "anyOf") + _listed(schema, "oneOf") + _listed(schema, "allOf")
        return set[str]().union(*(allowed(option, depth + 1) for option in options or [True]))

    declared = _inside(parameters, ["properties", key])
    return allowed(
        _inside(parameters, ["additionalProperties"]) if declared is None else declared, 0
    )


def _inside(schema: Any, path: Sequence[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    return list(schema[key]) if isinstance(schema.get(key), list) else []
