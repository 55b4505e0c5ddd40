"""A dataset's tools, whose calls and results have the form that TRL gives them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from turnax.envs.kit.sandbox import awaited
from turnax.envs.kit.session import ToolCall
from turnax.envs.kit.tools import Interface, Tool, tool
from turnax.envs.turns import CALL_TAGS, ParsedTurn, parse_turn
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.plugins import load_function
from turnax.experiments.models.template import Message

Interfaces = Mapping[str, Interface]  # by the names of their tools


def load_tool(spec: str) -> Tool:
    """Makes a tool of the function, whose result is a list or else Python's text of it."""
    try:
        loaded: Tool = tool(load_function(spec), effect="write")
    except (TypeError, ValueError, NameError) as error:
        raise UserError(f"env.tools: {error}") from None

    def call(**arguments: Any) -> Any:
        try:
            result = awaited(loaded.function(**arguments))
        except KeyError as error:  # the kit would add the error's name, and TRL does not
            raise LookupError(str(error)) from None
        # The text of a set or an iterator changes from run to run, so those become lists.
        return result if isinstance(result, list | set | frozenset | Iterator) else str(result)

    return dataclasses.replace(loaded, function=call)


def read_turn(text: str, tools: Interfaces) -> ParsedTurn:
    """Parses a turn. A tagged call counts whatever it names, but bare JSON may be an answer."""
    is_tagged = bool(tools) and any(tag in text for tag in CALL_TAGS)
    schemas = [interface.schema for interface in tools.values()]
    return parse_turn(text, None if is_tagged else tools, schemas=schemas)


def result_text(call: ToolCall) -> str:
    """Returns what the policy reads as the result of a call."""
    if call.error == "unknown_tool":
        return str({"error": f"Tool {call.name} not found."})
    if call.error:
        return str({"error": call.text.removeprefix("error: ")})
    return "" if call.result == "" else call.text


def result_message(call: ToolCall) -> Message:
    """Returns the result as a reward function gets it, in which a list stays a list."""
    content = call.result if isinstance(call.result, list) else result_text(call)
    return {"role": "tool", "name": call.name, "content": content}
