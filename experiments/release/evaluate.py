"""`turnax eval`: the checklist of one policy, others beside it, and the gate's verdict."""

import dataclasses
import logging
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from turnax.experiments.data.conversations import check_new_file, write_records
from turnax.experiments.evaluation.checklist import checklist
from turnax.experiments.evaluation.evidence import Evidence, NotMeasured
from turnax.experiments.evaluation.failures import failure_shares, fitting_signal
from turnax.experiments.evaluation.gate import gated_areas, judge
from turnax.experiments.evaluation.held_out import success_metrics
from turnax.experiments.files import finite, open_text
from turnax.experiments.redaction import HIDDEN, masked
from turnax.experiments.release.subject import Named, Subject
from turnax.experiments.release.trials import EnvTrials, Trials
from turnax.experiments.rollout.sources import evaluated_on
from turnax.experiments.runs import evaluations
from turnax.experiments.runs.sources import changed, find_sources

_log = logging.getLogger(__name__)


def evaluate(
    run: str | Path,
    overrides: Iterable[str] = (),
    *,
    policy: str | None = None,
    against: Iterable[str] = (),
    config: str | Path | None = None,
    record: str | Path | None = None,
) -> dict[str, Any]:
    """Evaluates a run, or a config's policy, and keeps the result in the run's `eval` folder.

    docs/evaluation.md describes the result, and how `policy` and `against` name policies.
    """
    subject = Subject(run, config, overrides)
    settings, setting = subject.config, subject.setting
    areas = {*settings.checklist.areas, *gated_areas(settings), *(["success"] if against else [])}
    if record:
        check_new_file(Path(record))
    if settings.checklist.general_data and "regression" in areas:
        with open_text(Path(settings.checklist.general_data)):  # now, and not after an hour's play
            pass
    own = subject.find(policy)
    rivals = [subject.find(name) for name in ([against] if isinstance(against, str) else against)]
    known: dict[str, Trials[Any]] = {}

    def trials_of(named: Named) -> Trials[Any]:
        def start() -> Evidence:
            if named.start is None:
                raise NotMeasured("it has no earlier checkpoint to be compared with")
            return trials_of(named.start)

        if named.name not in known:
            kind: type[Trials[Any]] = EnvTrials if settings.env else Trials
            known[named.name] = kind(named.name, named.load(), setting, settings, start)
        return known[named.name]

    def result_of(named: Named, rival: Evidence | None) -> dict[str, Any]:
        trials = trials_of(named)
        entries = checklist(trials, settings.checklist, areas, rival)
        return {"policy": named.name, **success_metrics(trials.held_out()), "checklist": entries}

    for rival in rivals:  # an endpoint that refuses does so before the long part
        trials_of(rival).held_out()
    trials = trials_of(own)
    result: dict[str, Any] = {"format_version": evaluations.FORMAT_VERSION} | result_of(own, None)
    sampled = "success" in areas and settings.checklist.samples > 1
    lost = result["end/env_error"], settings.checklist.max_lost
    result |= {
        "split": settings.eval.split,
        "evaluated_on": evaluated_on(settings, setting),
        "overrides": _shareable(subject.changes),
        "changed_files": _changed_files(subject),
        "advice": fitting_signal(failure_shares(trials.sampled())) if sampled else None,
        "gate": judge(settings.gate, result["checklist"], *lost) if settings.gate else None,
        "against": [],
    }
    if record:
        rows = (
            dataclasses.replace(
                conversation, extra={"success": episode.success, "split": settings.eval.split}
            )
            for episode in trials.episodes
            if episode.error is None
            for conversation in episode.conversations()
        )
        write_records(rows, Path(record))
    try:
        for rival in rivals:
            result["against"].append(result_of(rival, trials))
    finally:  # an endpoint that breaks down must not cost what has been measured
        if subject.run:
            _keep(subject.run.path, result)
    return dict(finite(result))


def _changed_files(subject: Subject) -> list[str]:
    """Those of the environment or the harness that are not what the run trained with."""
    stored = subject.run.info().get("sources", {}) if subject.run else {}
    names = changed(stored, sources := find_sources(subject.config))
    return [sources[name].path.name for name in names if name.startswith(("env.", "harness."))]


def _shareable(changes: dict[str, Any]) -> dict[str, Any]:
    """Without secrets. A request's body may hold anything, so only its checksum is kept."""
    return {
        key: f"crc {zlib.crc32(repr(x).encode()):08x}" if key.startswith("endpoint.body") else x
        for key, x in masked(changes).items()
        if x != HIDDEN  # giving the run's key again does not make it another evaluation
    }


def _keep(run: Path, result: dict[str, Any]) -> None:
    try:
        _log.info("the result is in %s", evaluations.write(run, result))
    except OSError as error:
        _log.warning("warning: the result is not kept in %s: %s", run, error.strerror)
