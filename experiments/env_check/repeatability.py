"""Determinism and isolation: the same task, seed and messages must always go the same way."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from turnax.experiments.env_check.playing import Place, Play
from turnax.experiments.rollout.environments import TaskEnv, TextEnv


def unrepeatable(
    source: TaskEnv, pair: Sequence[TextEnv], scripts: Mapping[Place, Sequence[Sequence[str]]]
) -> Iterator[str]:
    """Plays each script alone on two instances, again on the first, and then on both at once."""
    seen = set()
    for place, own in scripts.items():
        for script in own:
            first, *again = (Play(source, env, place).run(script) for env in (*pair, pair[0]))
            together = [Play(source, env, place) for env in pair]
            for message, play in itertools.product(script, together):
                play.run([message])
            if changed := [play for play in again if play != first]:
                problem = (
                    f"determinism: {_difference(first, changed[0])} differs when an episode is "
                    "repeated. It reads a clock or an unseeded generator, or state outlives reset"
                )
            elif changed := [play for play in together if play != first]:
                problem = (
                    f"isolation: {_difference(first, changed[0])} differs when two episodes run at "
                    "once, so instances share state"
                )
            if changed and problem not in seen:
                seen.add(problem)
                yield problem


def _difference(a: Play, b: Play) -> str:
    if a.prompt != b.prompt:
        return "the prompt"
    for ours, theirs in zip(a.exchanges, b.exchanges, strict=False):
        if ours.observation != theirs.observation:
            return f"the result of {ours.call.name}" if ours.call else "an observation"
    return "the reward or the verdict"
