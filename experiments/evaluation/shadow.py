"""A shadow run: what a policy would have done at each turn of recorded episodes.

It always sees the recorded history, and none of its calls is executed.
"""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from turnax.experiments.core.buckets import taking_urls
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.statistics import Ratio, share
from turnax.experiments.data.conversations import Conversation, is_trained
from turnax.experiments.data.reading import read_rows
from turnax.experiments.evaluation.actions import difference
from turnax.experiments.evaluation.target import EvalTarget
from turnax.experiments.models.template import Message, calls_as_text

FORMAT_VERSION = 1


@taking_urls("run")
def shadow(
    run: str | Path,
    file: str | Path,
    overrides: Iterable[str] = (),
    *,
    policy: str | None = None,
    config: str | Path | None = None,
) -> dict[str, Any]:
    """The shares of turns and of episodes on which the policy agrees, and every difference."""
    target = EvalTarget(run, config, overrides)
    if unread := [key for key in target.changes if key.startswith(("gate.", "checklist."))]:
        raise UserError(f"{unread[0]} has no effect on a shadow run")
    ref = target.find(policy)
    lines, episodes = zip(*_episodes(Path(file)), strict=True)
    proposals = ref.load().respond(episodes)
    by_episode = [list(_compare(*pair)) for pair in zip(episodes, proposals, strict=True)]
    compared = np.array([len(turns) for turns in by_episode])
    if not compared.any():
        raise UserError(f"{file} has no assistant turn that {ref.name} could answer in place of")
    same = np.array([sum(turn["differs_in"] is None for turn in turns) for turns in by_episode])
    differences = [
        {"row": row, "line": line} | turn
        for row, (line, turns) in enumerate(zip(lines, by_episode, strict=True), 1)
        for turn in turns
        if turn["differs_in"]
    ]
    played = np.sign(compared)
    return {
        "format_version": FORMAT_VERSION,
        "policy": ref.name,
        "episodes": len(episodes),
        "turns": int(compared.sum()),
        "skipped_turns": sum(text is None for own in proposals for text in own),
        "same_turns": share(Ratio(same, compared))._asdict(),
        "same_episodes": share(Ratio(played * (same == compared), played))._asdict(),
        "kinds": dict(collections.Counter(turn["differs_in"] for turn in differences)),
        "differences": differences,
    }


def _episodes(path: Path) -> Iterator[tuple[int, Conversation]]:
    for row in read_rows(path):
        if not isinstance(row.record, Conversation):
            raise UserError(f"{row.where}: a shadow run needs episodes, not {row.shape}")
        yield row.line, row.record


def _compare(episode: Conversation, proposals: list[str | None]) -> Iterator[dict[str, Any]]:
    messages = episode.messages
    turns = enumerate((i for i, m in enumerate(messages) if m["role"] == "assistant"), 1)
    trained = [(turn, i) for turn, i in turns if is_trained(messages[i])]
    for (turn, i), proposed in zip(trained, proposals, strict=True):
        if proposed is not None:
            recorded = _first_action(messages[i])
            yield {
                "turn": turn,
                "differs_in": difference(recorded, proposed),
                "after": messages[i - 1]["content"] if i else "",
                "recorded": recorded,
                "proposed": proposed,
            }


def _first_action(message: Message) -> str:
    calls = message.get("tool_calls", ())[:1]
    return calls_as_text({"content": "" if calls else message["content"], "tool_calls": calls})
