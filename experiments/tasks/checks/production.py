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
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import read_json
from turnax.experiments.tasks.checks import scripts
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.episode import Episode
from turnax.experiments.tasks.guard import GuardedEnv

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


def read_calls(path: Path, spec: EnvSpec) -> Sequence[Recorded]:
    try:
        calls = read_recording(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not calls:
        raise UserError(f"{path} holds no calls")
    for call in calls:
        if not 0 <= (call.task or 0) < spec.num_tasks("train"):
            raise UserError(f"{path}, line {call.line}: there is no training task {call.task}")
    return calls


def schema_differences(env: EnvSpec, spec: Mapping[str, Any]) -> Iterator[str]:
    ours = _by_name(env.tools)
    for name in dict.fromkeys([*spec, *ours]):
        if name in ours and name in spec:
            yield from (f"schema: {text}" for text in differences(ours[name], spec[name], name))
        elif name in spec:
            yield f"schema: {name} is in production only"
        elif ours[name] != _by_name([CONFIRM.interface.schema]).get(name):
            yield f"schema: {name} is not in production"


def behaviour_differences(env: GuardedEnv, calls: Sequence[Recorded]) -> list[str]:
    """Calls are made in order, from a fresh start wherever their `task` changes."""
    inner, max_turns = env.call("reading it", lambda e: e.unwrapped), 2 * len(calls) + 1
    found, toolbox = [], {}
    if isinstance(inner, ToolEnv):
        inner.max_turns, inner.max_output, toolbox = max_turns, 10**7, dict(inner.toolbox)
    for task, of_task in itertools.groupby(calls, lambda call: call.task or 0):
        runner = None
        for call in of_task:
            if runner is None or runner.episode.end is not None:
                runner = scripts.started(env, scripts.check_start("train", task), max_turns)
            script = [call_message(call.tool, call.arguments)]
            if call.tool in toolbox and toolbox[call.tool].needs_confirmation:
                asked = {"tool": call.tool, "arguments": call.arguments}
                script.insert(0, call_message("confirm", asked))
            departures = _departures(scripts.run_script(runner, script), call)
            if text := "; ".join(itertools.islice(departures, 3)):
                found.append(f"behaviour: line {call.line}, {call.tool}: {text}")
    more = [f"behaviour: {len(found) - _MOST} more of {len(calls)} recorded calls differ"]
    return found[:_MOST] + more * (len(found) > _MOST)


def differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in dict.fromkeys([*theirs, *ours]):
            pair = ours.get(key, _ABSENT), theirs.get(key, _ABSENT)
            yield from differences(*pair, f"{path}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")
    elif ours != theirs or isinstance(ours, bool) != isinstance(theirs, bool):
        yield f"{path} is {_brief(ours)} here, and {_brief(theirs)} in production"


def _departures(episode: Episode, call: Recorded) -> Iterator[str]:
    """Errors need not be worded alike."""
    if episode.error:
        yield scripts.crash_of(episode)
        return
    last = scripts.Exchange(*episode.texts[-2:])
    result = last.observation
    if call.error is not None:
        if not last.failed:
            yield f"it succeeds here, and fails in production: {call.error}"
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
        is_default = (key, value) == ("additionalProperties", False)
        if unsaid or is_default or key in ("title", "$schema", "$defs", "definitions"):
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
