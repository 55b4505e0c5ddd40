"""A declared environment's calls and observations as text.

Their text is a sequence of symbols: a line for each field of an observation; and for a call, the
tool and then each argument. A tokenizer that knows the symbols reads each as one token.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from turnax.envs import messages, wording
from turnax.envs.answers import comparable
from turnax.envs.declaration import ABSENT, Answer, Call, Environment, Field, Parameter, Tool
from turnax.envs.episode import ERROR, Turn
from turnax.envs.messages import BAD_ARGUMENTS, MALFORMED, UNKNOWN_TOOL, FinalOutput, MessageError
from turnax.envs.turns import ANSWER, END_ANSWER, parse_turn

# What follows an argument: another, the end of a call, or the end of an answer.
ENDINGS = ", ", "}}", "}" + END_ANSWER


def tool_schemas(env: Environment) -> list[dict[str, Any]]:
    """The tools as OpenAI's API and chat templates describe them."""
    return [_schema(tool) for tool in env.tools if not isinstance(tool, Answer)]


def system_prompt(env: Environment) -> str:
    lines = [f"{env.instructions} You have {env.max_turns} turns."]
    for answer in (tool for tool in env.tools if isinstance(tool, Answer)):
        lines.append(messages.how_to_answer(p.name for p in answer.parameters))
        lines += [
            f"{p.name} is one of {', '.join(map(json.dumps, p.choices))}."
            for p in answer.parameters
        ]
    return "\n".join(lines)


def tool_symbol(tool: Tool) -> str:
    if isinstance(tool, Answer):
        return ANSWER + "{"
    return f'{{"name": {json.dumps(tool.name)}, "arguments": {{' + ("" if tool.parameters else "}}")


def closing(tool: Tool) -> int:
    """The place in `ENDINGS` of what ends its last argument."""
    return 2 if isinstance(tool, Answer) else 1


def argument_symbol(parameter: Parameter, choice: object, ending: int) -> str:
    return f"{json.dumps(parameter.name)}: {json.dumps(choice)}{ENDINGS[ending]}"


def argument_symbols(tool: Tool) -> list[list[str]]:
    """For each parameter, the symbol of each choice."""
    return [
        [argument_symbol(p, c, closing(tool) if p is tool.parameters[-1] else 0) for c in p.choices]
        for p in tool.parameters
    ]


def field_symbols(env: Environment) -> list[list[str]]:
    """For each field of an episode's observations, the symbol of each value."""
    return [[_line(field, value) for value in field.values] for field in (*env.fields, ERROR)]


def all_symbols(env: Environment) -> list[str]:
    groups = [[tool_symbol(tool) for tool in env.tools], *field_symbols(env)]
    groups += [choices for tool in env.tools for choices in argument_symbols(tool)]
    return list(dict.fromkeys(symbol for group in groups for symbol in group))


def longest_call(env: Environment) -> int:
    """In symbols."""
    return 1 + env.max_parameters


def observation_text(env: Environment, observation: Sequence[int]) -> str:
    shown = zip((*env.fields, ERROR), observation, strict=True)
    return "".join(_line(field, field.values[i]) for field, i in shown if i != ABSENT)


def call_text(env: Environment, tool: int, arguments: Sequence[int]) -> str:
    chosen = zip(argument_symbols(env.tools[tool]), arguments, strict=False)
    return tool_symbol(env.tools[tool]) + "".join(choices[i] for choices, i in chosen)


def read_turn(env: Environment, message: str) -> Turn:
    arguments: Any = np.zeros(env.max_parameters, np.int32)
    tool, given, chatter, error = 0, None, "", ABSENT
    try:
        name, given, chatter = _read(message)
        names = [None if isinstance(tool, Answer) else tool.name for tool in env.tools]
        if name not in names:
            raise MessageError(MALFORMED if name is None else UNKNOWN_TOOL)
        parameters = env.tools[tool := names.index(name)].parameters
        if not isinstance(given, dict) or given.keys() != {p.name for p in parameters}:
            raise MessageError(BAD_ARGUMENTS)
        choose = _answered if name is None else _choice
        arguments[: len(parameters)] = [choose(p, given[p.name]) for p in parameters]
    except MessageError as bad:
        error = bad.kind
    return Turn(
        Call(np.int32(tool), arguments),  # type: ignore[arg-type]
        error,
        chatter=bool(chatter),
        language_change=bool(wording.scripts([message, chatter, given])),
        polite=wording.is_polite(chatter),
        forbidden=any(map(wording.is_forbidden, wording.strings([chatter, given]))),
    )


def _read(message: str) -> tuple[str | None, Any, str]:
    """The tool's name, or None for an answer; the arguments; and the chatter."""
    said = messages.read_message(message)
    if isinstance(said, FinalOutput):
        return None, messages.json_object(said.body), said.chatter
    # As in compiled rollouts, whose symbols cannot tell such text from a garbled call.
    if said.chatter and "<tool_call>" not in message and parse_turn(message).content:
        raise MessageError(MALFORMED)
    return said


def _choice(parameter: Parameter, value: object) -> int:
    if isinstance(value, str) and value in parameter.choices:
        return parameter.choices.index(value)
    if isinstance(value, str) and parameter.open:
        named = [wording.has_word(value, str(choice)) for choice in parameter.choices[:-1]]
        return [*named, True].index(True)
    raise MessageError(BAD_ARGUMENTS)


def _answered(parameter: Parameter, value: object) -> int:
    choices = list(map(comparable, parameter.choices))
    return choices.index(comparable(value)) if comparable(value) in choices else ABSENT


def _schema(tool: Tool) -> dict[str, Any]:
    properties = {
        p.name: {"type": "string"} | ({} if p.open else {"enum": list(p.choices)})
        for p in tool.parameters
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _line(field: Field, value: str | int) -> str:
    return f"{field.name}: {value}\n"
