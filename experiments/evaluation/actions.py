"""Whether two messages do the same thing, however they are written."""

import contextlib
from typing import Any

from turnax.envs import messages
from turnax.envs.answers import comparable

_AN_ANSWER, _TEXT = object(), object()  # in place of a tool's name


def difference(recorded: str, proposed: str) -> str | None:
    """What differs: the `tool`, its `arguments`, the `answer`, the `text`, or their `kind`."""
    (old_kind, old), (kind, new) = _action(recorded), _action(proposed)
    if kind != old_kind:
        return "tool" if isinstance(kind, str) and isinstance(old_kind, str) else "kind"
    return None if old == new else {_AN_ANSWER: "answer", _TEXT: "text"}.get(kind, "arguments")


def _action(message: str) -> tuple[object, Any]:
    try:
        said = messages.read_message(message)
    except messages.MessageError:
        return _TEXT, message.split()
    if isinstance(said, messages.ToolRequest):
        return said.name, said.arguments  # exactly: to a tool, case can matter
    with contextlib.suppress(messages.MessageError):
        return _AN_ANSWER, comparable(messages.json_object(said.body))
    return _AN_ANSWER, said.body.split()
