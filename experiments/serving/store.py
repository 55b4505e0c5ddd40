"""A recordings folder: a file for each episode, which is whole or absent."""

import json
import re
from pathlib import Path

from turnax.experiments.core.files import write_text, writing_to
from turnax.experiments.data.conversations import as_row
from turnax.experiments.data.recordings import FORMAT_VERSION
from turnax.experiments.serving.protocol import Json
from turnax.experiments.serving.recorder import Recorder
from turnax.experiments.tasks.episode import EpisodeRow


def write(folder: Path, recorder: Recorder) -> None:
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
        "rows": [_row(row) for row in episode.rows],
    }
    name = recorder.policy_version or recorder.policy or ""
    folder /= re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-80:]
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / f"{recorder.id}.json", json.dumps(content) + "\n")


def _row(row: EpisodeRow) -> Json:
    arrays = {"tokens": row.tokens, "logp": row.logp, "turn": row.turn} if row.tokens else {}
    return as_row(row.conversation) | arrays
