"""What an agent's turn asks of an environment: one tool call, or a final answer."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from turnax.envs import strict_json
from turnax.envs.turns import ANSWER, END_ANSWER, final_output, parse_turn
from turnax.envs.xml_calls import Schemas

ERRORS = "not a JSON tool call or answer", "unknown tool", "bad arguments"
MALFORMED, UNKNOWN_TOOL, BAD_ARGUMENTS = range(3)


class MessageError(ValueError):
    """A message that cannot be played. `kind` indexes `ERRORS`."""

    def __init__(self, kind: int, problem: str | None = None) -> None:
        super().__init__(problem or ERRORS[kind])
        self.kind = kind


class ToolRequest(NamedTuple):
    name: str
    arguments: Any  # as given, so perhaps not an object
    chatter: str  # the text around it, and any keys of its own invention


class FinalOutput(NamedTuple):
    body: str
    chatter: str


def read_message(message: str, schemas: Schemas = ()) -> ToolRequest | FinalOutput:
    """One call, in any form that `parse_turn` reads, or one `<final_output>` block."""
    turn = parse_turn(message, schemas=schemas)
    if len(turn.calls) == 1:
        name, arguments, other_keys = turn.calls[0]
        invented = json.dumps(other_keys, ensure_ascii=False) if other_keys else ""
        return ToolRequest(name, arguments, turn.content + invented)
    if turn.calls:
        raise MessageError(MALFORMED, "make one tool call in a turn")
    if not (answer := final_output(turn.content)):
        raise MessageError(MALFORMED)
    return FinalOutput(*answer)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = strict_json.loads(text)
    except ValueError:
        raise MessageError(MALFORMED) from None
    if not isinstance(value, dict):
        raise MessageError(MALFORMED)
    return value


def call_message(name: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def answer_message(answer: Mapping[str, Any]) -> str:
    return ANSWER + json.dumps(answer, ensure_ascii=False) + END_ANSWER


def how_to_answer(keys: Iterable[str]) -> str:
    fields = ", ".join(f"{json.dumps(key, ensure_ascii=False)}: ..." for key in keys)
    return f"When you are done, reply with only {ANSWER}{{{fields}}}{END_ANSWER}, in JSON."
