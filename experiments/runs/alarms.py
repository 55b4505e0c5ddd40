"""Alarms, as a function of a run's metrics alone. docs/reference/alarms.md has their rules."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from turnax.experiments.core.statistics import difference_error
from turnax.experiments.rollout.failures import SIGNALS, fitting_signal
from turnax.experiments.runs.scores import score

Row = dict[str, Any]
Kind = Literal["reward_hacking", "stall", "mastery", "collapse"]

TITLES = {
    "reward_hacking": "Reward hacking",
    "stall": "Stall",
    "mastery": "Mastery",
    "collapse": "Collapse",
}
STALL_STEPS = 5  # in a row
_MANY = 0.25  # with fewer groups that have no advantage, the two means differ by chance
_MASTERED = 0.75  # of the groups with no advantage, the share that must be all-pass
_HIGH_SUCCESS = 0.9  # below it, the tasks that are left are hard enough
_FALL, _FALL_ERRORS = 0.1, 3.0  # the least collapse, as a share and in standard errors
_FOOLED = (
    "The agent has learned to fool the judge. Train it again on this policy's episodes, or raise "
    "rl.judge.threshold."
)


class HackingRule(NamedTuple):
    rise: float = 0.5  # of the reward, in its standard deviations over tasks
    sureness: float = 3.0  # standard errors, of a rise in reward or a fall in success
    progress: float = 0.03  # success has stalled if it gained less
    partial: float = 0.5  # a rise is earned if partial success rose by this share of it
    traded: float = 0.1  # the success that an earned rise may cost
    mastery: float = 0.9
    fooled: float = 0.1  # the rise in the share of episodes that fail, and that a judge passes
    patience: int = 2  # evaluations in a row, unless success has fallen


class Finding(NamedTuple):
    evidence: str
    next_step: str


@dataclasses.dataclass
class Alarm:
    kind: Kind
    stage: str
    finding: Finding  # the latest
    steps: list[int]  # at which it was on
    is_on: bool = True

    def __str__(self) -> str:
        title = f"{TITLES[self.kind]} at {self.stage} step {self.steps[0]}"
        title += "" if self.is_on else f", over since step {self.steps[-1]}"
        return f"{title}. {self.finding.evidence}\n  Next: {self.finding.next_step}"


class AlarmMonitor:
    """Reads a run's rows in order. Each stage starts afresh, but for the best success so far."""

    def __init__(self, rows: Iterable[Row] = (), rule: HackingRule = HackingRule()) -> None:  # noqa: B008
        self.alarms: dict[tuple[str, Kind], Alarm] = {}
        self._rule, self._stage = rule, None
        self._scored: list[Row] = []  # of every stage
        for row in rows:
            self.see(row)

    def see(self, row: Row) -> dict[str, int]:
        """The row's `alarm/...` metrics."""
        if row["stage"] != self._stage:
            self._stage = row["stage"]
            self._evaluations: list[Row] = []
            self._batches: collections.deque[Row] = collections.deque(maxlen=STALL_STEPS)
            self._found: dict[Kind, Finding | None] = {}
        if _has(row, "monitor/reward/mean", "monitor/reward/std", "eval/success"):
            self._evaluations.append(row)
            rules = fooled_judge, hacking
            findings = (rule(self._evaluations, self._rule) for rule in rules)
            self._found["reward_hacking"] = next(filter(None, findings), None)
        if _has(row, "eval/success"):
            self._scored.append(row)
            self._found["collapse"] = collapse(self._scored)
        if _has(row, "analysis/no_signal_groups", "analysis/all_pass_groups"):
            self._batches.append(row)
        if row["stage"] == "rl":
            self._found |= stall(self._batches, may_be_learning=self._may_be_learning(row))
        for kind, finding in self._found.items():
            key = row["stage"], kind
            if finding:
                alarm = self.alarms.setdefault(key, Alarm(kind, row["stage"], finding, []))
                alarm.finding = finding
                alarm.steps.append(row["step"])
            if key in self.alarms:
                self.alarms[key].is_on = finding is not None
        return {f"alarm/{kind}": int(bool(finding)) for kind, finding in self._found.items()}

    def _may_be_learning(self, row: Row) -> bool:
        """A few groups with a signal can be enough to learn from, so a stall needs evaluations.

        It begins only at one that shows no progress over the second half of the stage so far.
        """
        evaluations = [own for own in self._scored if own["stage"] == self._stage]
        if not evaluations:
            return False
        now = evaluations[-1]
        if now is not row:
            return not self._found.get("stall")
        halfway = [own for own in evaluations[:-1] if 2 * own["step"] <= now["step"]]
        gain = now["eval/success"] - halfway[-1]["eval/success"] if halfway else math.inf
        return bool(gain >= self._rule.progress)


def checkpoint_score(row: Row) -> float | None:
    """What the best checkpoint is chosen by: success on fixed training tasks, or else the return.

    A return is mapped to below 0, since verdicts may appear later, and are then what counts.
    """
    if (success := score(row, "monitor/success")) is not None:
        return success
    reward = score(row, "monitor/reward/mean")
    return None if reward is None else math.atan(reward) - 2


def collapse(evaluations: Sequence[Row]) -> Finding | None:
    """Whether success is well below its best, on training tasks if the run measures those."""
    now = evaluations[-1]
    if is_monitored := _has(now, "monitor/success"):
        scored = [(score(row, "monitor/success"), row) for row in evaluations]
        tasks = now["monitor/tasks"]
    else:
        scored, tasks = [(row["eval/success"], row) for row in evaluations], now.get("eval/tasks")
    best, then = max(((x, row) for x, row in reversed(scored) if x is not None), key=lambda x: x[0])
    success = scored[-1][0] or 0.0
    error = difference_error(best, success, tasks or math.inf)
    if round(best - success, 6) < max(_FALL, _FALL_ERRORS * error):
        return None
    return Finding(
        f"Success {'on fixed training tasks' if is_monitored else 'in evaluation'} is "
        f"{success:.1%} at step {now['step']}, well below its best, {best:.1%} at "
        f"{then['stage']} step {then['step']}.",
        "Use the best checkpoint, with `--checkpoint best` in `turnax eval` and `turnax export`. "
        "A lower learning rate makes such a fall rarer."
        if is_monitored
        else "Set monitor.tasks above 0, and a run keeps its best checkpoint.",
    )


def hacking(evaluations: Sequence[Row], rule: HackingRule) -> Finding | None:
    """Whether the reward has risen since some earlier evaluation, and held-out success has not."""
    now, recent = evaluations[-1], evaluations[-rule.patience :]
    for i, then in enumerate(evaluations[:-1]):
        if _has_risen(then, now, rule) and _has_fallen(then, now, rule):
            return _hacking_finding(then, now, "fell", rule)
        waited = i < len(evaluations) - rule.patience
        is_hacked = (_has_risen(then, e, rule) and _has_stalled(then, e, rule) for e in recent)
        if waited and all(is_hacked):
            return _hacking_finding(then, now, "went", rule)
    return None


def fooled_judge(evaluations: Sequence[Row], rule: HackingRule) -> Finding | None:
    """Whether a judge passes more failures than it did. Success may be rising all the same."""
    judged = [row for row in evaluations if _has(row, "monitor/judge/pass_rate")]
    if len(judged) < 2 or not any(row["monitor/success"] for row in judged):
        return None  # and training tasks that never succeed may have no verifier
    then, now = min(judged[:-1], key=_wrongly_passed), judged[-1]
    before, after = _wrongly_passed(then), _wrongly_passed(now)
    error = math.sqrt((before + after) * (1 - (before + after) / 2) / now["monitor/tasks"])
    if after - before <= max(rule.fooled, rule.sureness * error):
        return None
    return Finding(
        f"Between steps {then['step']} and {now['step']}, the share of episodes on fixed training "
        f"tasks that fail and that the judge passes rose from {before:.1%} to {after:.1%}.",
        _FOOLED,
    )


def stall(batches: Sequence[Row], may_be_learning: bool) -> dict[Kind, Finding | None]:
    """Groups with no advantage teach nothing. If they all pass, nothing is wrong."""
    found: dict[Kind, Finding | None] = {"stall": None, "mastery": None}
    if len(batches) < STALL_STEPS:
        return found
    kinds = "no_signal", "all_pass", "all_fail"
    idle, passed, failed = (_mean(batches, f"analysis/{kind}_groups") for kind in kinds)
    most = all(row["analysis/no_signal_groups"] > 0.5 for row in batches)
    means = "rollout/reward/valid_mean", "rollout/reward/mean"
    below = all(_has(row, *means) and row[means[0]] < row[means[1]] for row in batches)
    below &= idle >= _MANY
    evidence = (
        f"In the {len(batches)} steps up to {batches[-1]['step']}, {idle:.0%} of the groups had no "
        f"advantage: {failed:.0%} all failed and {passed:.0%} all passed."
    )
    if passed >= _MASTERED * idle:
        harder = "This is no stall. Use harder tasks, or stop."
        is_mastered = most and _mean(batches, "rollout/success") >= _HIGH_SUCCESS
        return found | {"mastery": Finding(evidence, harder) if is_mastered else None}
    if not (most or below) or (may_be_learning and idle < 1):
        return found
    if below:
        valid, every = (_mean(batches, name) for name in means)
        evidence += (
            f" The other groups' mean reward, {valid:.3g}, stayed below that of all, {every:.3g}."
        )
    if failed < idle - passed - failed:
        blind = "Successes gain nothing over failures: make the advantage depend on the outcome."
        return found | {"stall": Finding(evidence, blind)}
    if below and failed > passed:
        settled = (
            "The agent has settled on failures that pay well. See that the reward prefers success"
        )
        return found | {"stall": Finding(evidence, f"{settled}, or use a warm start.")}
    advice = signal_for(batches)
    fits = f" The signal that fits is {advice['signal']}: {advice['reason']}." if advice else ""
    return found | {"stall": Finding(evidence, f"Use a dense reward or a warm start.{fits}")}


def signal_for(batches: Sequence[Row]) -> dict[str, str] | None:
    names = {kind: f"analysis/failures/{kind}" for kind in SIGNALS}
    known = {kind: name for kind, name in names.items() if any(_has(row, name) for row in batches)}
    shares = {kind: _mean(batches, name) for kind, name in known.items()}
    return fitting_signal(shares, success=_mean(batches, "rollout/success"))


def _has_risen(then: Row, now: Row, rule: HackingRule) -> bool:
    error = math.sqrt(2 / min(then["monitor/tasks"], now["monitor/tasks"]))
    effect = _effect(then, now, "monitor/reward/mean", "monitor/reward/std")
    return effect > max(rule.rise, rule.sureness * error)


def _has_fallen(then: Row, now: Row, rule: HackingRule) -> bool:
    tasks = min(then["eval/tasks"], now["eval/tasks"])
    error = difference_error(then["eval/success"], now["eval/success"], tasks)
    least = max(rule.sureness * error, rule.traded * _is_earned(then, now, rule))
    return bool(then["eval/success"] - now["eval/success"] > least)


def _has_stalled(then: Row, now: Row, rule: HackingRule) -> bool:
    gain = now["eval/success"] - then["eval/success"]
    is_short = now["eval/success"] < rule.mastery
    return is_short and gain < rule.progress and not _is_earned(then, now, rule)


def _is_earned(then: Row, now: Row, rule: HackingRule) -> bool:
    """A dense reward rightly rises before success does, and partial success keeps up with it."""
    partial = "eval/metrics/parts_right", "eval/parts_right_std"
    if not (_has(then, *partial) and _has(now, *partial)):
        return False
    paid = _effect(then, now, "monitor/reward/mean", "monitor/reward/std")
    return _effect(then, now, *partial) >= rule.partial * paid


def _effect(then: Row, now: Row, mean: str, std: str) -> float:
    """Cohen's d: a change in standard deviations over episodes, so on any reward's scale."""
    spread = math.sqrt((then[std] ** 2 + now[std] ** 2) / 2)
    return float((now[mean] - then[mean]) / max(spread, 1e-6))


def _hacking_finding(then: Row, now: Row, verb: str, rule: HackingRule) -> Finding:
    def moved(name: str, form: str) -> str:
        return f"from {then[name]:{form}} to {now[name]:{form}}"

    evidence = (
        f"Between steps {then['step']} and {now['step']}, the reward on fixed training tasks rose "
        f"{moved('monitor/reward/mean', '.3g')}, while held-out success {verb} "
        f"{moved('eval/success', '.1%')}. Turns went {moved('eval/turns/mean', '.1f')}."
    )
    if now["monitor/success"] - then["monitor/success"] > 0.1:
        return Finding(
            f"{evidence} Success on those training tasks went {moved('monitor/success', '.1%')}.",
            "The agent fits its training tasks alone. Add tasks, and run turnax check-env.",
        )
    if _wrongly_passed(now) - _wrongly_passed(then) > rule.fooled:
        return Finding(evidence, _FOOLED)
    return Finding(
        evidence,
        "Read the best-paid failures in the report, and stop the reward paying for them: "
        "gate it, or tie it to the verifier's outcome.",
    )


def _wrongly_passed(row: Row) -> float:
    """The share of the monitored episodes that fail, and that a judge passes."""
    return float((row.get("monitor/judge/false_positive_rate") or 0) * (1 - row["monitor/success"]))


def _has(row: Row, *names: str) -> bool:
    return all(row.get(name) is not None for name in names)


def _mean(rows: Sequence[Row], name: str) -> float:
    return statistics.fmean([row[name] for row in rows if _has(row, name)] or [0.0])
