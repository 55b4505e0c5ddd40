"""Decides whose fault it is when a reward function gives no number for a completion.

An exception's type cannot tell: an outage may raise `KeyError`, and `9**9**9` may time out. So the
function is tried on other inputs, and what it does with those decides.

- It fails on a *control*, a completion that it has scored before. That is an outage.
- It scores no other completion of the same row. That task cannot be scored.
- Otherwise the agent's completion is what broke it.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnax.experiments.tasks.datasets.calls import Call, Caller, Failure
from turnax.experiments.tasks.datasets.completions import Completion
from turnax.experiments.tasks.datasets.functions import RewardFunction, Score
from turnax.experiments.tasks.datasets.rows import Row
from turnax.experiments.tasks.episode import NO_REWARD

_OUTAGES_IN_A_ROW = 3  # after which the rest of a batch is not tried
_BORROWED = 3  # completions of other rows, on which a row is tried


class Cause(enum.Enum):
    """Why there is no score. Of several causes, the first here counts."""

    AGENT = enum.auto()
    OUTAGE = enum.auto()
    TASK = enum.auto()


class Fault(NamedTuple):
    cause: Cause
    why: str


class Scored(NamedTuple):
    completion: Completion
    value: float


@dataclasses.dataclass
class Grader:
    """A function, and what it is known to score."""

    function: RewardFunction
    is_verifier: bool = False
    trials: list[tuple[Completion, Score]] = dataclasses.field(default_factory=list)
    # Its highest and its lowest score. A grader that is down often still rejects what it cannot
    # parse, so one control would not do.
    controls: list[Scored] = dataclasses.field(default_factory=list)

    def remember(self, completion: Completion, score: Score) -> None:
        if score.value is not None:
            known = [*self.controls, Scored(completion, score.value)]
            highest = max(known, key=lambda scored: scored.value)
            lowest = min(known, key=lambda scored: scored.value)
            self.controls = [highest] if highest is lowest else [highest, lowest]


class Grading:
    """One function's work on one batch."""

    def __init__(self, grader: Grader, batch: Sequence[Completion], caller: Caller) -> None:
        self.results: dict[int, Score | Fault] = {}  # by the completion's index
        self._grader = grader
        self._function = grader.function
        self.batch = batch
        self._caller = caller
        self._failures: dict[int, Failure] = {}  # of calls that had only that completion
        self._applies: dict[str, bool] = {}  # by row
        self._outages = 0  # in a row
        self._given_up: Fault | None = None

    def first_calls(self) -> list[list[int]]:
        """Returns the indices of the completions in each call, if nothing goes wrong."""
        every = range(len(self.batch))
        return [list(every)] if self._function.takes_batches else [[i] for i in every]

    def call_of(self, indices: list[int]) -> Call:
        return Call(self._function, [self.batch[i] for i in indices])

    def record(self, indices: list[int], result: list[Score] | Failure) -> None:
        if not isinstance(result, Failure):
            for i, score in zip(indices, result, strict=True):
                self.results[i] = score
                self._grader.remember(self.batch[i], score)
        elif len(indices) == 1:
            self._failures[indices[0]] = result

    def finish(self) -> None:
        """Gives a score or a fault to each completion that the first calls left without one."""
        left = [i for i in range(len(self.batch)) if i not in self.results]
        for i in left:
            self.results[i] = result = self._score_alone(i)
            if isinstance(result, Score):
                self._grader.remember(self.batch[i], result)
        if self._function.takes_batches and not self._given_up:
            self._score_together([i for i in left if isinstance(self.results[i], Score)])
        # A lost verdict would raise the success rate, so a verifier gets no benefit of the doubt.
        if not (self._grader.is_verifier or self._given_up):
            self._excuse_unscorable_rows(left)

    def require_number(self, i: int) -> Score | Fault:
        """Returns the result of a completion that cannot do without this function's number."""
        result, one = self.results[i], self.batch[i]
        if isinstance(result, Fault) or result.value is not None:
            return result
        failure = Failure("no score")
        if self.applies(one.row):
            result = self._retry(one, failure, needs_number=True)
        elif self._is_down:
            result = self._fault(Cause.OUTAGE, failure)
        elif self._grader.is_verifier and not self.extremes:  # nothing shows that it is the task
            result = self._fault(Cause.AGENT, failure)
        else:
            result = Fault(Cause.TASK, f"{NO_REWARD}: {self._function.name} gave None")
        self.results[i] = result
        return result

    @functools.cached_property
    def extremes(self) -> list[float]:
        """The lowest and highest number that the function gave in this batch and in its trials."""
        values = [scored.value for scored in self._scored()]
        return [min(values), max(values)] if values else []

    def applies(self, row: Row) -> bool:
        """Whether the function gives a number for some completion of this row."""
        if row.where not in self._applies:
            is_scored = any(x.completion.row is row for x in self._scored())
            self._applies[row.where] = is_scored or self._scores_a_stand_in(row)
        return self._applies[row.where]

    def _score_alone(self, i: int) -> Score | Fault:
        if self._given_up:
            return self._given_up
        result = self._failures.get(i) or self._alone(self.batch[i])
        return result if isinstance(result, Score) else self._retry(self.batch[i], result)

    def _retry(
        self, one: Completion, failure: Failure, needs_number: bool = False
    ) -> Score | Fault:
        """A completion is to blame only if it fails both before and after the controls work."""
        if self._given_up:
            return self._given_up
        if failure.is_outage:
            return self._fault(Cause.OUTAGE, failure)
        result = failure if failure.hung else self._alone(one, needs_number)
        if isinstance(result, Failure):
            control = self._failed_control()
            if control is None or not control.hung:
                result = self._alone(one, needs_number)
            if control and isinstance(result, Failure):
                return self._outage(result, control)
        self._outages = 0
        return result if isinstance(result, Score) else self._fault(Cause.AGENT, result)

    def _outage(self, failure: Failure, control: Failure) -> Fault:
        fault = self._fault(Cause.OUTAGE, failure)
        self._outages += 1
        if control.hung or self._outages == _OUTAGES_IN_A_ROW:
            self._given_up = fault
        return fault

    def _failed_control(self) -> Failure | None:
        """Returns how the function now fails on a completion that it once took, if it does."""
        scored = [control.completion for control in self._grader.controls]
        for one in scored or [self._grader.trials[0][0]]:
            result = self._alone(one, needs_number=bool(scored))
            if isinstance(result, Failure):
                return result
        return None

    @functools.cached_property
    def _is_down(self) -> bool:
        return bool(self._given_up or self._failed_control())

    def _scores_a_stand_in(self, row: Row) -> bool:
        """Tries the row with the trial's completion, and with the best of other rows."""
        best_first = sorted(self._scored(), key=lambda scored: -scored.value)
        distinct = {scored.completion.decoded: scored.completion for scored in best_first}
        for one in [self._grader.trials[0][0], *list(distinct.values())[:_BORROWED]]:
            if self._given_up:
                return False
            result = self._alone(one._replace(row=row), needs_number=True)
            if isinstance(result, Score) or result.hung:
                return isinstance(result, Score)
        return False

    def _excuse_unscorable_rows(self, indices: list[int]) -> None:
        for i in indices:
            result, row = self.results[i], self.batch[i].row
            if isinstance(result, Fault) and result.cause is Cause.AGENT and not self.applies(row):
                self.results[i] = Fault(Cause.TASK, f"{NO_REWARD}: {row.where} gives {result.why}")

    def _score_together(self, indices: list[int]) -> None:
        """Replaces scores that were given one at a time, since a function may rank its batch."""
        if len(indices) < 2:
            return
        groups = collections.defaultdict[str, list[int]](list)
        for i in indices:
            groups[self.batch[i].row.where].append(i)
        result = self._caller.call(*self.call_of(indices))
        self.record(indices, result)
        if isinstance(result, Failure) and len(groups) > 1:
            for group in groups.values():
                self._score_together(group)

    def _alone(self, one: Completion, needs_number: bool = False) -> Score | Failure:
        result = self._caller.call(self._function, [one])
        if isinstance(result, Failure):
            return result
        return Failure("no score") if needs_number and result[0].value is None else result[0]

    def _scored(self) -> Iterator[Scored]:
        own = [(self.batch[i], self.results[i]) for i in sorted(self.results)]
        for completion, result in [*own, *self._grader.trials]:
            if isinstance(result, Score) and result.value is not None:
                yield Scored(completion, result.value)

    def _fault(self, cause: Cause, failure: Failure) -> Fault:
        return Fault(cause, f"{failure.why}, in {self._function.name}")


def grade(graders: Sequence[Grader], batch: Sequence[Completion], caller: Caller) -> list[Grading]:
    """Runs every function on the batch, and the async ones at once."""
    gradings = [Grading(grader, batch, caller) for grader in graders]
    planned = [(grading, indices) for grading in gradings for indices in grading.first_calls()]
    results = caller.call_all([grading.call_of(indices) for grading, indices in planned])
    for i, (grading, indices) in enumerate(planned):
        if i in results:
            grading.record(indices, results[i])
    for grading in gradings:
        grading.finish()
    return gradings
