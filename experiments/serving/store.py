"""A recordings folder: a file for each episode, which is whole or absent."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from turnax.experiments.core.files import write_text, writing_to
from turnax.experiments.core.redaction import redacted_data
from turnax.experiments.data.conversations import as_row
from turnax.experiments.data.recordings import FORMAT_VERSION
from turnax.experiments.serving.protocol import Json
from turnax.experiments.serving.recorder import Recorder
from turnax.experiments.tasks.episode import EpisodeRow


def write(folder: Path, recorder: Recorder, secrets: Sequence[str] = ()) -> None:
    episode = recorder.with_rows()
    content = {
        "format_version": FORMAT_VERSION,
        "policy": recorder.policy,
        "policy_version": recorder.policy_version,
        "task": recorder.task,
        "split": recorder.split,
        "evaluation": recorder.is_evaluation,
        "evolved": recorder.is_evolved,
        "began": recorder.began,
        "end": None if episode.end is None else episode.end.name.lower(),
        "error": episode.error,
        "rewards": episode.rewards or None,
        "success": episode.verdict,
        "metrics": episode.metrics,
        "temperatures": [turn.tokens.temperature for turn in recorder.turns if turn.tokens],
        "rows": [_row(row, secrets) for row in episode.rows],
    }
    name = recorder.policy_version or recorder.policy or ""
    folder /= re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-80:]
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(
            folder / f"{recorder.id}.json", json.dumps(redacted_data(content, secrets)) + "\n"
        )


def _row(row: EpisodeRow, secrets: Sequence[str]) -> Json:
    """A row that holds a secret is kept without its tokens, which would spell the secret out."""
    text = as_row(row.conversation)
    if not row.tokens or redacted_data(text, secrets) != text:
        return text
    return text | {"tokens": row.tokens, "logp": row.logp, "turn": row.turn}
