"""Reads tools' schemas and calls, in any trainer's spelling, into OpenAI's."""

from typing import Any

from turnax.experiments.data.fields import BadField, Fields, decoded, expect
from turnax.experiments.models.template import tool_call

Json = dict[str, Any]

_ARGUMENTS = "arguments", "parameters", "args", "input"


def read_tools(value: Any, field: str) -> list[Json]:
    listed = expect(decoded(value, field) or [], list, field, "a list of tools")
    return [_tool(decoded(item, f"{field}[{i}]"), f"{field}[{i}]") for i, item in enumerate(listed)]


def read_calls(value: Any, field: str, parent: Fields | None) -> list[Json]:
    """One call, or a list of them."""
    if not isinstance(value := decoded(value, field), list):
        value, paths = [value], [field]
    else:
        paths = [f"{field}[{i}]" for i in range(len(value))]
    return [
        read_call(Fields(decoded(call, path), path, "a tool call", parent))
        for call, path in zip(value, paths, strict=True)
    ]


def read_call(call: Fields) -> Json:
    (call_id, _), _ = call.take("id"), call.take_all("type", "index")
    function = Fields(*call.take("function"), "an object", call) if "function" in call else call
    name, field = function.take("name")
    expect(name, str, field, "the tool's name")
    given = [(decoded(value, field), field) for value, field in function.take_all(*_ARGUMENTS)]
    filled = [(expect(x, dict, field, "an object"), field) for x, field in given if x is not None]
    arguments: Json = next((value for value, _ in filled if value), {})
    for value, field in filled:
        if value and value != arguments:
            raise BadField(field, "the call has two sets of arguments")
    for key, value in function.left.items():
        if not arguments and value and isinstance(value, dict):
            raise BadField(function.path(key), "a call's arguments go under 'arguments'")
    return ({"id": call_id} if call_id else {}) | tool_call(name, arguments)


def _tool(value: Any, field: str) -> Json:
    tool = expect(value, dict, field, "a tool")
    flat = {key: item for key, item in tool.items() if key not in ("type", "function")}
    given = expect(tool.get("function") or flat, dict, f"{field}.function", "an object")
    expect(given.get("name"), str, f"{field}.name", "the tool's name")
    function = {
        "parameters" if key in ("input_schema", "inputSchema") else key: item
        for key, item in given.items()
        if item is not None and key != "cache_control"
    }
    if "parameters" in function:
        function["parameters"] = decoded(function["parameters"], f"{field}.parameters")
    return {"type": "function", "function": function}
