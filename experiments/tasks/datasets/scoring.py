"""Gives a dataset's episodes their rewards and verdicts, from what its functions say of them."""

import reprlib
from collections.abc import Sequence
from typing import NamedTuple

from turnax.experiments.core.errors import UserError
from turnax.experiments.tasks.datasets.calls import Caller, Failure
from turnax.experiments.tasks.datasets.completions import Completion
from turnax.experiments.tasks.datasets.functions import RewardFunction, Score
from turnax.experiments.tasks.datasets.grading import Cause, Fault, Grader, Grading, grade
from turnax.experiments.tasks.episode import Episode


class _Term(NamedTuple):
    """One part of the reward."""

    name: str  # of its metric
    spec: str
    weight: float


class Scorer:
    def __init__(
        self, rewards: Sequence[tuple[str, float]], success: str | None, timeout: float, steps: int
    ) -> None:
        """Loads the functions. `rewards` has the name and the weight of each."""
        self._success = success
        self._timeout = timeout
        self._steps = steps
        # A function that is both a reward and the verifier is called once.
        specs = filter(None, [*(spec for spec, _ in rewards), success])
        self._graders = {spec: Grader(RewardFunction.load(spec), spec == success) for spec in specs}
        self._terms: list[_Term] = []
        for number, (spec, weight) in enumerate(rewards, 1):
            name = self._graders[spec].function.name
            if any(term.name == name for term in self._terms):
                name = f"{name}_{number}"
            self._terms.append(_Term(name, spec, weight))

    def try_functions(self, trials: Sequence[Completion]) -> None:
        """Refuses a function that does not fit the data, before any training."""
        caller = Caller(self._timeout, 0, self._steps)
        for trial in trials:
            for grader in self._graders.values():
                result = caller.call(grader.function, [trial])
                if isinstance(result, Failure):
                    raise _failed_trial(grader.function, trial, result)
                if grader.is_verifier:
                    _verdict(grader.function, result[0])
                grader.trials.append((trial, result[0]))
                grader.remember(trial, result[0])

    def score(self, episodes: Sequence[Episode], batch: Sequence[Completion], step: int) -> None:
        """Sets each episode's reward and verdict, or says why it has none."""
        caller = Caller(self._timeout, step, self._steps)
        graded = grade(list(self._graders.values()), batch, caller)
        gradings = dict(zip(self._graders, graded, strict=True))
        for i, episode in enumerate(episodes):
            faults = self._set_verdict(episode, gradings, i)
            faults += self._set_reward(episode, gradings, i)
            if faults:
                _end(episode, faults)

    def _set_verdict(self, episode: Episode, gradings: dict[str, Grading], i: int) -> list[Fault]:
        if self._success is None:
            return []
        result = gradings[self._success].require_number(i)
        if isinstance(result, Fault):
            return [result]
        episode.verdict = _verdict(self._graders[self._success].function, result)
        return []

    def _set_reward(self, episode: Episode, gradings: dict[str, Grading], i: int) -> list[Fault]:
        results = [gradings[term.spec].results[i] for term in self._terms]
        if all(isinstance(result, Score) and result.value is None for result in results):
            results = [gradings[term.spec].require_number(i) for term in self._terms]
            if not all(map(_is_of_task, results)):  # the others just do not apply to this row
                results = [Score(None, {}) if _is_of_task(x) else x for x in results]
        for term, result in zip(self._terms, results, strict=True):
            if isinstance(result, Fault):
                continue
            episode.metrics |= {f"reward/{term.name}/{k}": x for k, x in result.metrics.items()}
            if result.value is None:
                episode.rewards[-1] += _in_place_of_none(gradings[term.spec], term.weight, i)
            else:
                episode.metrics[f"reward/{term.name}"] = result.value
                episode.rewards[-1] += term.weight * result.value
        return [result for result in results if isinstance(result, Fault)]


def _in_place_of_none(grading: Grading, weight: float, i: int) -> float:
    """None adds nothing, as in TRL, unless a completion would dodge a penalty by that."""
    worst = min((weight * value for value in grading.extremes), default=0.0)
    return worst if worst < 0 and grading.applies(grading.batch[i].row) else 0.0


def _is_of_task(result: Score | Fault) -> bool:
    return isinstance(result, Fault) and result.cause is Cause.TASK


def _end(episode: Episode, faults: Sequence[Fault]) -> None:
    """An outage in one function does not excuse breaking another."""
    fault = min(faults, key=lambda fault: fault.cause.value)
    if fault.cause is Cause.AGENT:
        episode.spoil(fault.why)
    else:
        episode.lose(fault.why)


def _verdict(function: RewardFunction, score: Score) -> bool:
    if score.value not in (None, 0, 1):
        gave = f"must give True or False, and gave {score.value}"
        raise UserError(f"env.success: {function.name} {gave}")
    return bool(score.value)


def _failed_trial(function: RewardFunction, trial: Completion, failure: Failure) -> UserError:
    row, form = trial.row, "text" if isinstance(trial.row.prompt, str) else "messages"
    return UserError(
        f"{function.name} fails on {row.where}, with the completion {trial.text!r}: "
        f"{failure.why}. It was given the completion as {form}, like the prompt, "
        f"and the columns {reprlib.repr(row.columns)}."
    )
