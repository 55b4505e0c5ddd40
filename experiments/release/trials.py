"""Plays what the checklist asks for, when it asks, and once."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from turnax.experiments.config.schema import Config, RolloutConfig
from turnax.experiments.errors import USER_CODE_ERRORS, describe
from turnax.experiments.evaluation import rewording
from turnax.experiments.evaluation.evidence import Change, Evidence, Fault, NotMeasured
from turnax.experiments.evaluation.held_out import fixed_request, spread
from turnax.experiments.evaluation.intervals import Ratio
from turnax.experiments.harness.tasks import Harness
from turnax.experiments.release import variations
from turnax.experiments.release.candidate import Candidate
from turnax.experiments.rollout.environments import TaskEnv, attribute
from turnax.experiments.rollout.guard import GuardedEnv
from turnax.experiments.rollout.played import Played, to_outcomes
from turnax.experiments.rollout.request import Request, Start
from turnax.experiments.rollout.summary import Outcomes
from turnax.experiments.rollout.text_episode import TextEpisode

S = TypeVar("S", TaskEnv, Harness)

_log = logging.getLogger(__name__)


class Trials(Evidence, Generic[S]):
    """What can be played in any setting."""

    def __init__(
        self,
        name: str,
        candidate: Candidate,
        setting: S,
        config: Config,
        start: Callable[[], Evidence],
    ) -> None:
        self._name, self._candidate, self._config = name, candidate, config
        self._setting: S = setting
        self._start = start
        self._request = fixed_request(config.eval, setting.num_tasks(config.eval.split))
        self._few = spread(len(self._request.tasks), config.checklist.tasks)
        self._played: dict[str, Outcomes] = {}

    @functools.cached_property
    def episodes(self) -> Sequence[Played]:
        """The held-out ones."""
        return self._episodes("held-out tasks", self._setting, self._request, self._config.rollout)

    def held_out(self) -> Outcomes:
        if "" not in self._played:
            self._played[""] = to_outcomes(self.episodes, self._request.group_size).without_reward()
        return self._played[""]

    def sampled(self) -> Outcomes:
        own = self._config.checklist
        request = dataclasses.replace(
            self._request.take(self._few), group_size=own.samples, temperature=own.temperature
        )
        return self._play("samples", self._setting, request)

    def changed(self, change: Change) -> tuple[Outcomes, Outcomes]:
        raise NotMeasured("a harness has its own prompts and tools, which turnax cannot change")

    def general_loss(self) -> Ratio:
        return self._loss

    def start(self) -> Evidence:
        return self._start()

    @functools.cached_property
    def _loss(self) -> Ratio:
        return self._candidate.loss(self._config.checklist.general_data)

    def _play(
        self, what: str, setting: S, request: Request, rollout: RolloutConfig | None = None
    ) -> Outcomes:
        if what not in self._played:
            episodes = self._episodes(what, setting, request, rollout or self._config.rollout)
            self._played[what] = to_outcomes(episodes, request.group_size).without_reward()
        return self._played[what]

    def _episodes(
        self, what: str, setting: S, request: Request, rollout: RolloutConfig
    ) -> Sequence[Played]:
        count = len(request.tasks) * request.group_size
        _log.info("%s: %d episodes for %s", self._name, count, what)
        if isinstance(setting, Harness):
            return self._candidate.serve(setting, request)
        return self._candidate.play(setting, request, rollout)


class EnvTrials(Trials[TaskEnv]):
    """An environment can also be played with one thing changed."""

    @functools.cached_property
    def episodes(self) -> Sequence[Played]:
        with GuardedEnv(self._setting, self._config.rollout.step_timeout) as env:
            # So that no episode's latency includes compiling a built-in environment.
            if env.call("reading it", lambda own: attribute(own, "declaration")):
                TextEpisode(env, Start("train", 0, 0), max_turns=1).say("", 0, 0)
        return super().episodes

    def faulty(self, fault: Fault) -> Outcomes:
        env = variations.with_fault(self._setting, fault, self._config.checklist.fault_chance)
        if env is None:
            return self.held_out()
        return self._play(f"the fault '{fault}'", env, self._request.take(self._few))

    def changed(self, change: Change) -> tuple[Outcomes, Outcomes]:
        if change == "hardened":
            return self.held_out(), self._hardened()
        rollout = self._config.rollout
        if change != "reordered_fields" and self._candidate.wordless:
            raise NotMeasured(self._candidate.wordless)
        if change == "shuffled_tools":
            env = variations.with_shuffled_tools(self._setting)
        else:
            env = self._rewritten(change)
        if change.startswith("reworded") and rollout.max_tokens:  # or longer words would fail it
            rollout = dataclasses.replace(rollout, max_tokens=2 * rollout.max_tokens)
        after = self._play(change.replace("_", " "), env, self._request.take(self._few), rollout)
        return self.held_out().take(self._few), after

    def _hardened(self) -> Outcomes:
        assert self._config.env
        env, split = variations.hardened(self._setting, self._config.env), self._request.split
        if env is self._setting:
            return self.held_out()
        if env.num_tasks(split) != self._setting.num_tasks(split):
            raise NotMeasured("the hardened variant has other tasks")
        return self._play("the hardened variant", env, self._request)

    def _rewritten(self, change: Change) -> TaskEnv:
        own = variations.own_attribute(self._setting, "reword")

        def reword(text: str) -> str:
            try:
                return str((own and own(text)) or rewording.reworded(text))
            except USER_CODE_ERRORS as error:
                raise NotMeasured(f"the environment's reword raised {describe(error)}") from None

        rewrites: dict[str, tuple[variations.Rewrite, variations.Rewrite]] = {
            "reordered_fields": (rewording.reordered, rewording.reordered),
            "reworded_tasks": (reword, str),
            "reworded_observations": (str, reword),
        }
        task, observation = rewrites[change]
        # A last reply is never read.
        seen = [e.texts[:-1:2] for e in self.episodes if isinstance(e, TextEpisode)]
        if all(
            [  # noqa: C419 (every text is tried, so that a faulty reword shows here)
                (observation if i else task)(text) == text
                for own in seen
                for i, text in enumerate(own)
            ]
        ):
            how = "" if change == "reordered_fields" else ", and the environment has no reword"
            raise NotMeasured(f"there are no fields to rewrite{how}")
        return variations.with_rewritten(self._setting, task, observation)
