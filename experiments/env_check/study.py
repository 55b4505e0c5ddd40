"""An expert, trivial players and probes on the same tasks, and what their results show."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from turnax.experiments.env_check.playing import Place, Play, expert_script, probes
from turnax.experiments.rollout.environments import TaskEnv, TextEnv

_NONSENSE = ["0", "{", '{"name": "?", "arguments": {}}', "<final_output>{}</final_output>"]
_EXPERT_SOLVES, _CONSTANT_SOLVES = 0.95, 0.9


@dataclasses.dataclass(frozen=True)
class Study:
    plays: dict[str, list[Play]]  # by player, one for each task
    probed: list[list[Play]]  # for each task, a call of each tool that the expert did not use

    @property
    def main(self) -> list[Play]:
        return self.plays.get("expert", self.plays["nonsense"])

    def scripts(self, tasks: int) -> dict[Place, list[list[str]]]:
        """What was said on about this many of the tasks."""
        pairs = list(zip(self.main, self.probed, strict=True))
        return {
            play.place: [[x.message for x in own.exchanges] for own in (play, *probed)]
            for play, probed in pairs[:: max(len(pairs) // tasks, 1)]
        }

    def baselines(self) -> dict[str, dict[str, Any]]:
        """On the held-out tasks."""
        results: dict[str, dict[str, Any]] = {}
        for name in (name for name in self.plays if name != "nonsense"):
            plays = [play for play in self.plays[name] if play.place.split == "eval"]
            reward = sum(play.total_reward for play in plays) / len(plays)
            results[name] = {
                "tasks": len(plays),
                "success": statistics.fmean(play.success for play in plays),
                "reward": reward if math.isfinite(reward) else None,
            }
            if name == "constant":
                results[name]["message"] = _constant(self.plays["expert"])
        return results

    def results_of(self, tool: str) -> set[str]:
        exchanges = (x for play in itertools.chain(self.main, *self.probed) for x in play.exchanges)
        return {x.observation for x in exchanges if x.call and x.call.name == tool}

    def problems(self) -> list[str]:
        return [*self._crashes(), *self._tool_failures(), *self._weak_baselines()]

    def _crashes(self) -> Iterator[str]:
        plays = itertools.chain(*self.plays.values(), *self.probed)
        bad = (play for play in plays if play.crash or not math.isfinite(play.total_reward))
        crashes = collections.Counter(play.crash or "a reward is not finite" for play in bad)
        for crash, count in crashes.most_common(3):
            yield f"crash: {crash} ({count} episodes). Training would leave those episodes out"

    def _tool_failures(self) -> Iterator[str]:
        results = collections.defaultdict(list)
        for exchange in (x for play in self.plays.get("expert", ()) for x in play.exchanges):
            if exchange.call:
                results[exchange.call.name].append(exchange)
        for name, own in results.items():
            if failed := [x.observation for x in own if x.failed]:
                count = f"{len(failed)} of the expert's {len(own)} calls"
                yield f"tool: {name} fails in {count}, as with {failed[0][:160]!r}"

    def _weak_baselines(self) -> Iterator[str]:
        experts, tasks = self.plays.get("expert", []), len(self.main)
        if (solved := sum(play.success for play in experts)) < _EXPERT_SOLVES * len(experts):
            yield f"baseline: the expert solves only {solved} of {tasks} tasks"
        for name, who, most in [
            ("do_nothing", "doing nothing", 0),
            ("constant", "a constant answer", _CONSTANT_SOLVES * tasks),
        ]:
            plays = self.plays.get(name, [])
            if (solved := sum(play.success for play in plays)) > most:
                yield f"baseline: {who} solves {solved} of {tasks} tasks"
            paid = sum(
                best.success and not ours.success and ours.total_reward >= best.total_reward
                for ours, best in zip(plays, experts, strict=False)
            )
            if paid:
                yield f"reward: on {paid} of {tasks} tasks, {who} fails and is paid like the expert"


def run_study(source: TaskEnv, env: TextEnv, places: Sequence[Place]) -> Study:
    scripts: dict[str, Any] = {"do_nothing": itertools.repeat(""), "nonsense": _NONSENSE}
    plays = {}
    if "expert" in source.demonstrators:
        plays["expert"] = [Play(source, env, place).run(expert_script(env)) for place in places]
        scripts["constant"] = itertools.repeat(_constant(plays["expert"]))
    for name, script in scripts.items():
        plays[name] = [Play(source, env, place).run(script) for place in places]
    probed = [
        [Play(source, env, play.place).run([call]) for call in probes(source, play)]
        for play in plays.get("expert", plays["nonsense"])
    ]
    return Study(plays, probed)


def _constant(experts: Sequence[Play]) -> str:
    trained = [play for play in experts if play.exchanges and play.place.split == "train"]
    return statistics.mode([play.exchanges[-1].message for play in trained] or [""])
