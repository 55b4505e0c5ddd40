"""Reads messages, in any trainer's or API's spelling, into OpenAI's."""

import collections
import dataclasses
import json
import reprlib
from typing import Any

from turnax.envs.turns import END_THINK, THINK, parse_turn, split_reasoning, with_reasoning
from turnax.experiments.core.errors import suggestion
from turnax.experiments.data.fields import BadField, Fields, decoded, expect, flag
from turnax.experiments.data.tools import Json, read_call, read_calls
from turnax.experiments.models.template import Message, tool_call

_CALLERS = "function_call", "tool_call"  # roles whose text is a call
_SPELLINGS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "ai", "model", *_CALLERS),
    "tool": ("function", "observation", "tool_response", "function_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in (role, *names)}
_TEXT = "content", "value", "refusal"
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_TRAINS = ["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"]
_TRAINS += ["train", "training"]
_TRAINED_SPANS = "train_detail", "training_detail", "reasoning_training_detail"
_TEXT_PARTS = "text", "input_text", "output_text", "refusal"
_MEDIA = "image", "audio", "video", "document", "input_"  # how their types begin
_LABELS = {"name", "id", "tool_call_id", "type", "timestamp", "model", "agent", "message_type"}
_LABELS |= {"tools", "functions"}
_WHOLE = "a turn is trained whole or not at all, and not in parts"


@dataclasses.dataclass
class _Turn:
    """What the keys and the parts of one message add up to."""

    separator: str  # between parts of text
    texts: list[str] = dataclasses.field(default_factory=list)
    reasoning: list[str] = dataclasses.field(default_factory=list)
    calls: list[Json] = dataclasses.field(default_factory=list)
    results: list[Message] = dataclasses.field(default_factory=list)
    parts_trained: set[bool | None] = dataclasses.field(default_factory=set)


def read_messages(
    value: Any, field: str, parent: Fields | None = None, separator: str = ""
) -> list[Message]:
    """`parent` is told of the keys that were not used. `separator` joins parts of text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decoded(value, field)
    messages: list[Message] = []
    for i, item in enumerate(expect(value, list, field, "a list of messages")):
        is_json = isinstance(item, str) and item.startswith("{")
        item = decoded(item, f"{field}[{i}]") if is_json else item
        _add_message(messages, Fields(item, f"{field}[{i}]", "a message", parent), separator)
    # OpenAI's shape ties a result to its call by an id, where ShareGPT goes by their order.
    waiting: collections.deque[str] = collections.deque()
    for i, message in enumerate(messages):
        if message["role"] != "tool":
            calls = enumerate(message.get("tool_calls", ()))
            waiting = collections.deque(call.setdefault("id", f"call_{i}_{j}") for j, call in calls)
        elif waiting:
            message.setdefault("tool_call_id", waiting.popleft())
    order_results(messages)
    return messages


def order_results(messages: list[Message]) -> None:
    """Chat templates show no ids, so a model can tell only by its place what a result answers."""
    for i, message in enumerate(messages):
        if len(ids := [call["id"] for call in message.get("tool_calls", ())]) < 2:
            continue
        places = {str(call_id): place for place, call_id in enumerate(ids)}
        results = messages[i + 1 : i + 1 + len(ids)]
        if len(places) == len(ids) and all(str(m.get("tool_call_id")) in places for m in results):
            results.sort(key=lambda result: places[str(result["tool_call_id"])])
            messages[i + 1 : i + 1 + len(ids)] = results


def _add_message(messages: list[Message], given: Fields, separator: str) -> None:
    name, field = given.take("role", "from", "type")
    if given.left.keys() == {"data"}:  # as LangChain saves a message
        given = Fields(*given.take("data"), "a message", given)
        given.take("type")
    if (name := expect(name, str, field, "a role").strip().lower()) not in _ROLES:
        raise BadField(field, f"unknown role {name[:40]!r}. {suggestion(name[:40], _ROLES)}")
    role, turn = _ROLES[name], _read_turn(given, name, separator)
    if turn.calls and role != "assistant":
        raise BadField(given.path("tool_calls"), "only the assistant calls tools")
    if turn.results and role == "assistant":
        raise BadField(given.path("content"), "the assistant gives no tool results")
    trained = _is_trained(given, turn, role)
    message = {"role": role, "content": _content(turn, given.field)} | given.left
    given.take_all(*("tool_call_id", "name") if role == "tool" else ())
    message |= {"tool_calls": turn.calls} if turn.calls else {}
    message |= {"weight": 0} if trained is False and role == "assistant" else {}

    messages += turn.results  # Anthropic's come before the text of their turn
    last = messages[-1] if messages else {}
    if _continues(last, name):
        inherits = trained is None and "tool_calls" in last
        if message.get("weight") != last.get("weight") and not inherits:
            raise BadField(given.field, _WHOLE)
        last["content"] += message["content"]
        last |= {"tool_calls": [*last.get("tool_calls", ()), *turn.calls]} if turn.calls else {}
    elif turn.texts or not turn.results:
        messages.append(message)


def _continues(last: Message, name: str) -> bool:
    """ms-swift splits a turn into its reasoning, its text and a message for each call."""
    if last.get("role") != "assistant" or _ROLES[name] != "assistant":
        return False
    thought, rest = split_reasoning(last["content"], may_be_opened=False)
    return name == "tool_call" or bool(thought and not rest and "tool_calls" not in last)


def _read_turn(given: Fields, name: str, separator: str) -> _Turn:
    turn, texts = _Turn(separator), given.take_all(*_TEXT)
    if name in _CALLERS:
        _add_written_calls(turn, *(texts.pop(0) if texts else given.take("value")), given)
    for value, field in texts:
        if _ROLES[name] == "tool":
            turn.texts.append(_result(value, field, given, separator))
        else:
            _add_parts(turn, value, field, given)
    for value, field in given.take_all("tool_calls", "function_call"):
        _add_calls(turn, read_calls(value, field, given) if value else [])
    for value, field in given.take_all(*REASONING_KEYS if _ROLES[name] == "assistant" else ()):
        inner = _Turn("", parts_trained=turn.parts_trained)
        _add_parts(inner, value, field, given)
        if (text := "".join(inner.reasoning + inner.texts)) not in turn.reasoning:
            turn.reasoning.append(text)
    if not (texts or turn.calls):
        for key, value in given.left.items():
            if key not in _LABELS and value and isinstance(value, str | list | dict):
                raise BadField(given.path(key), "a message's text goes under 'content'")
    return turn


def _add_calls(turn: _Turn, calls: list[Json]) -> None:
    """Some files hold each call twice: here, and in the message's parts or text."""
    functions = [call["function"] for call in calls]
    if calls and functions == [call["function"] for call in turn.calls]:
        return
    text = turn.separator.join(turn.texts)
    written = parse_turn(text, [function["name"] for function in functions])
    if calls and functions == [tool_call(*call[:2])["function"] for call in written.calls]:
        turn.texts = [split_reasoning(text)[0] + written.content]
    turn.calls += calls


def _add_written_calls(turn: _Turn, value: Any, field: str, parent: Fields) -> None:
    """They are JSON, or else a model's own text, which may have reasoning and tags."""
    if isinstance(value, str) and value.lstrip().startswith("<"):
        parsed = parse_turn(value)
        turn.reasoning.append(parsed.reasoning or "")
        turn.texts.append(parsed.content)
        calls = [tool_call(c.name, c.arguments)["function"] | c.other_keys for c in parsed.calls]
        value = calls or value
    turn.calls += read_calls(value, field, parent)


def _add_parts(turn: _Turn, value: Any, field: str, parent: Fields) -> None:
    if isinstance(value, str):
        turn.texts.append(value)
        turn.parts_trained.add(None)
        return
    for i, item in enumerate(expect(value, list, field, "text or a list of parts")):
        item = {"text": item} if isinstance(item, str) else item
        part = Fields(item, f"{field}[{i}]", "text", parent)
        turn.parts_trained.add(_switch(part))
        kind, where = part.take("type")
        if kind is None or kind in _TEXT_PARTS:
            gap = "\n" if turn.calls and turn.texts and not turn.separator else ""
            turn.texts.append(gap + _text(*part.take("text", "value", "refusal")))
        elif kind in ("reasoning", "thinking"):
            turn.reasoning.append(_text(*part.take(kind, "value", "text")))
        elif kind == "tool_call" and "value" in part:
            turn.calls += read_calls(*part.take("value"), part)
        elif kind in ("tool_use", "tool_call"):
            turn.calls.append(read_call(part))
        elif kind == "tool_result":
            (call_id, where), (content, place) = part.take("tool_use_id"), part.take("content")
            text = _result(content or "", place, part, turn.separator)
            result = {"role": "tool", "content": text}
            result["tool_call_id"] = expect(call_id, str, where, "a tool_use_id")
            turn.results.append(result | ({"is_error": True} if part.take("is_error")[0] else {}))
        elif kind != "redacted_thinking":
            raise BadField(where, f"only text can be read, not {reprlib.repr(kind)}")


def _result(value: Any, field: str, parent: Fields, separator: str) -> str:
    """A tool's result is text or parts of text, or else any JSON, which the model reads as such."""
    first = value[0] if isinstance(value, list) and value else None
    kind = str(first.get("type", "text" * (len(first) == 1))) if isinstance(first, dict) else ""
    has_text = isinstance(first, dict) and first.keys() & {"text", "value"}
    if not (
        isinstance(value, str) or kind.startswith(_MEDIA) or (kind in _TEXT_PARTS and has_text)
    ):
        return json.dumps(value, ensure_ascii=False)
    inner = _Turn(separator)
    _add_parts(inner, value, field, parent)
    if inner.calls or inner.results or inner.reasoning:
        raise BadField(field, "a tool's result holds only text")
    return separator.join(inner.texts)


def _content(turn: _Turn, field: str) -> str:
    """The reasoning comes first, in its tags, and once even if the text repeats it."""
    text, reasoning = turn.separator.join(turn.texts), "\n".join(filter(None, turn.reasoning))
    if not (reasoning := reasoning.strip().removeprefix(THINK).removesuffix(END_THINK).strip()):
        return text
    thought, rest = split_reasoning(text, may_be_opened=text.lstrip().startswith(reasoning))
    if (parse_turn(thought).reasoning or reasoning) != reasoning:
        raise BadField(field, "it has one reasoning in its text, and another beside it")
    return with_reasoning(reasoning, rest)


def _is_trained(given: Fields, turn: _Turn, role: str) -> bool | None:
    """None if the message does not say. Only the assistant's turns can be trained."""
    if role != "assistant":
        given.take_all(*(key for key in _TRAINS if flag(given.left.get(key)) is False))
        return None
    own, parts = _switch(given), turn.parts_trained
    for spans, field in given.take_all(*_TRAINED_SPANS):
        listed = expect(spans, list, field, "a list of spans")
        parts = parts - {None} | {_switch(Fields(span, field, "a span")) for span in listed}
    if own is False or flag(given.take("is_demo")[0]):
        return False
    if False in parts and len(parts) > 1:
        raise BadField(given.field, _WHOLE)
    return False if False in parts else own


def _switch(given: Fields) -> bool | None:
    flags = []
    for value, field in given.take_all(*_TRAINS):
        if flag(value) is None:
            raise BadField(field, "expected true or false, or 1 or 0. Turns have no other weights")
        flags.append(flag(value))
    return all(flags) if flags else None


def _text(value: Any, field: str) -> str:
    return str(expect(value, str, field, "text"))
