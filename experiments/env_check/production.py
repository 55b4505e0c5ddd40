"""Compares a simulation with production: its schemas, and its responses to recorded calls."""

import contextlib
import itertools
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from turnax.envs import ToolEnv
from turnax.envs.kit.recordings import Recorded, read_recording
from turnax.envs.kit.session import CONFIRM
from turnax.envs.kit.tools import read_schema
from turnax.envs.messages import call_message
from turnax.experiments.env_check.playing import Place, Play
from turnax.experiments.errors import UserError
from turnax.experiments.files import read_json
from turnax.experiments.rollout.environments import TaskEnv, TextEnv

_ABSENT = object()
_DEEPEST = 16  # levels of a schema, which may refer to itself
_MOST = 20  # recorded calls to report


def read_spec(path: Path) -> dict[str, Any]:
    spec = read_json(path)
    spec = spec.get("tools") if isinstance(spec, dict) else spec
    if not isinstance(spec, list):
        raise UserError(
            f"{path} must hold a list of tool schemas, or an object with one as 'tools'"
        )
    try:
        return _by_name(spec)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def read_calls(path: Path, source: TaskEnv) -> Sequence[Recorded]:
    try:
        calls = read_recording(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not calls:
        raise UserError(f"{path} holds no calls")
    for call in calls:
        if not 0 <= (call.task or 0) < source.num_tasks("train"):
            raise UserError(f"{path}, line {call.line}: there is no training task {call.task}")
    return calls


def schema_differences(source: TaskEnv, spec: Mapping[str, Any]) -> Iterator[str]:
    ours = _by_name(source.tools)
    for name in dict.fromkeys([*spec, *ours]):
        if name in ours and name in spec:
            yield from (f"schema: {text}" for text in differences(ours[name], spec[name], name))
        elif name in spec:
            yield f"schema: {name} is in production only"
        elif ours[name] != _by_name([CONFIRM.interface.schema]).get(name):
            yield f"schema: {name} is not in production"


def behaviour_differences(source: TaskEnv, env: TextEnv, calls: Sequence[Recorded]) -> list[str]:
    """Calls are played in order, from a fresh start wherever their `task` changes."""
    found, kit = [], env.unwrapped if isinstance(env.unwrapped, ToolEnv) else None
    if kit:
        kit.max_turns, kit.max_output = 2 * len(calls) + 1, 10**7
    for task, own in itertools.groupby(calls, lambda call: call.task or 0):
        play = Play(source, env, Place("train", task))
        for call in own:
            play = Play(source, env, play.place) if play.over else play
            if kit and call.tool in kit.toolbox and kit.toolbox[call.tool].needs_confirmation:
                play.say(call_message("confirm", {"tool": call.tool, "arguments": call.arguments}))
            play.say(call_message(call.tool, call.arguments))
            if text := play.crash or "; ".join(itertools.islice(_departures(play, call), 3)):
                found.append(f"behaviour: line {call.line}, {call.tool}: {text}")
    more = [f"behaviour: {len(found) - _MOST} more of {len(calls)} recorded calls differ"]
    return found[:_MOST] + more * (len(found) > _MOST)


def differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in dict.fromkeys([*theirs, *ours]):
            yield from differences(
                ours.get(key, _ABSENT), theirs.get(key, _ABSENT), f"{path}.{key}"
            )
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")
    elif ours != theirs or isinstance(ours, bool) != isinstance(theirs, bool):
        yield f"{path} is {_brief(ours)} here, and {_brief(theirs)} in production"


def _departures(play: Play, call: Recorded) -> Iterator[str]:
    """Errors need not be worded alike."""
    last, result = play.exchanges[-1], play.exchanges[-1].observation
    if call.error is not None:
        yield from (
            [] if last.failed else [f"it succeeds here, and fails in production: {call.error}"]
        )
        return
    if not (isinstance(call.result, str) and call.result):
        with contextlib.suppress(ValueError):
            result = json.loads(result)
    yield from differences(result, call.result, "the result")


def _by_name(tools: Sequence[Any]) -> dict[str, Any]:
    schemas = map(read_schema, tools)
    return {
        name: {"description": " ".join(description.split()), **_normalised(parameters, parameters)}
        for name, description, parameters in schemas
    }


def _normalised(schema: Any, root: Mapping[str, Any], depth: int = 0) -> Any:
    """Without what only spelling decides: references, titles, order and empty keywords."""
    if isinstance(schema, list):
        return [_normalised(item, root, depth + 1) for item in schema]
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return schema
    result = dict(schema)
    if str(result.get("$ref")).startswith(("#/$defs/", "#/definitions/")):
        _, section, name = result.pop("$ref").split("/", 2)
        result = {**root.get(section, {}).get(name, {}), **result}
    if "anyOf" in result and all(
        list(x) == ["type"] for x in result["anyOf"] if isinstance(x, dict)
    ):
        result["type"] = [x["type"] for x in result.pop("anyOf") if isinstance(x, dict)]
    for key, value in list(result.items()):
        unsaid = key in ("required", "properties") and not value
        if (
            unsaid
            or key in ("title", "$schema", "$defs", "definitions")
            or (key, value) == ("additionalProperties", False)
        ):
            del result[key]
        elif key == "properties":
            result[key] = {name: _normalised(x, root, depth + 1) for name, x in value.items()}
        elif key in ("required", "enum", "type") and isinstance(value, list):
            result[key] = tuple(sorted(value, key=repr))
        elif key in ("items", "anyOf", "oneOf", "allOf", "additionalProperties"):
            result[key] = _normalised(value, root, depth + 1)
    return result


def _brief(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    text = json.dumps(value, ensure_ascii=False, default=reprlib.repr)
    return text if len(text) <= 80 else f"{text[:79]}…"
