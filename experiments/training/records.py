"""What the first host writes as a run goes: metrics with alarms, and what the report shows."""

import logging
from collections.abc import Callable

from turnax.experiments.analysis.alarms import Watch
from turnax.experiments.analysis.transcript import transcript
from turnax.experiments.config.schema import Config
from turnax.experiments.evaluation.checklist import checklist
from turnax.experiments.evaluation.evidence import Evidence
from turnax.experiments.evaluation.held_out import lost_counts
from turnax.experiments.files import write_text
from turnax.experiments.models.chat import Chat
from turnax.experiments.rollout.summary import Metrics, outcomes_of, truncation_note
from turnax.experiments.runs import episodes, evaluations
from turnax.experiments.runs.checkpoints import Position
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.metrics_log import Row, read_metrics

_log = logging.getLogger(__name__)


class Records:
    def __init__(
        self, folder: RunFolder, config: Config, chat: Chat, log: Callable[[Row], None]
    ) -> None:
        self._run, self._config, self._chat, self._log = folder.path, config, chat, log
        self._watch = Watch(read_metrics(self._run))  # a resumed run goes on where it was
        self._evaluated_on, self._has_noted_truncation = folder.evaluated_on(), False

    def log(self, at: Position, metrics: Metrics) -> None:
        row, known = {"stage": at.stage, "step": at.step} | metrics, len(self._watch.alarms)
        self._log(row | self._watch.see(row))
        for alarm in list(self._watch.alarms.values())[known:]:
            _log.warning("%s: %s", "note" if alarm.kind == "mastery" else "alarm", alarm)
        share = metrics.get("rollout/truncated_turns", metrics.get("eval/truncated_turns"))
        if not self._has_noted_truncation and (note := truncation_note(share)):
            self._has_noted_truncation = True
            _log.warning("warning: at %s step %d, %s", *at, note)

    def keep_evaluation(self, at: Position, held_out: Groups, trained: Groups | None) -> None:
        config = self._config
        write_text(self._run / "episode.txt", transcript(self._chat, held_out.episodes))
        if config.monitor.groups:
            batches = ({"training": trained} if trained else {}) | {"evaluation": held_out}
            episodes.write(self._run, at, self._chat, batches, config.monitor.groups)
        evidence = Evidence(outcomes_of(held_out.episodes, held_out.size))
        result = {"format_version": evaluations.FORMAT_VERSION, "policy": str(at)}
        result |= {"split": config.eval.split, "tasks": len(evidence.held_out().success)}
        result |= {"evaluated_on": self._evaluated_on, **lost_counts(evidence.held_out())}
        result |= {"checklist": checklist(evidence, config.checklist, config.checklist.areas)}
        evaluations.write(self._run, result, evaluations.DURING_TRAINING)
