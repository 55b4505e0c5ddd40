"""An episode as text for a person to read."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from turnax.algos.trajectory import End, Trajectory
from turnax.experiments.core.redaction import redacted
from turnax.experiments.models.chat import Chat


def spans(episodes: Trajectory, episode: int) -> Iterator[tuple[int, list[int], bool]]:
    """Each turn or stretch of context: its turn, its places, and whether it starts a later row."""
    for row in episodes.rows_of(episode):
        for turn, run in itertools.groupby(row, episodes.turn[episode].item):
            indices = list(run)
            yield turn, indices, indices[0] == row.start > 0


def transcript(chat: Chat, episodes: Trajectory, secrets: Sequence[str] = ()) -> str:
    """The first episode that no environment error lost, as the policy saw it but for secrets."""
    row = int(episodes.valid.argmax())

    def block(title: str, tokens: list[int]) -> str:
        text = redacted(chat.tokenizer.decode(tokens, skip_special_tokens=True), secrets).strip()
        return f"{title}\n{textwrap.indent(text, '    ')}\n" if text or "agent" in title else ""

    blocks = [block("[shared prompt]", episodes.prefix.tolist())]
    for turn, indices, restarts in spans(episodes, row):
        title = f"[agent, turn {turn + 1}] reward {episodes.rewards[row, turn]:+.3g}"
        other = "[a new context]" if restarts else "[environment]"
        blocks.append(block(other if turn < 0 else title, episodes.tokens[row, indices].tolist()))
    verdict = ("success, " if episodes.success[row] else "failure, ") * episodes.has_success
    ending = End(episodes.end[row]).name.lower().replace("_", " ")
    summary = f"task {episodes.task[row]}: {verdict}return {episodes.returns[row]:.5g}, {ending}"
    return "".join(blocks) + summary + "\n"
