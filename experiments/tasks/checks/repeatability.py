"""Determinism and isolation: the same task, seed and messages must always go the same way."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from turnax.experiments.tasks.checks.scripts import exchanges, run_script, started
from turnax.experiments.tasks.episode import Episode, Start
from turnax.experiments.tasks.guard import GuardedEnv


def unrepeatable(
    pair: Sequence[GuardedEnv], scripts: Mapping[Start, Sequence[Sequence[str]]]
) -> Iterator[str]:
    """Runs each script alone on two instances, again on the first, and then on both at once."""
    for start, script in ((start, x) for start, several in scripts.items() for x in several):
        first, *again = (run_script(started(env, start), script) for env in (*pair, pair[0]))
        together = [started(env, start) for env in pair]
        for message, runner in itertools.product(script, together):
            run_script(runner, [message])
        if what := _difference(first, again):
            yield (
                f"determinism: {what} differs when an episode is repeated. It reads a clock or an "
                "unseeded generator, or state outlives reset"
            )
        elif what := _difference(first, [runner.episode for runner in together]):
            when = "when two episodes run at once"
            yield f"isolation: {what} differs {when}, so instances share state"


def _difference(a: Episode, others: Sequence[Episode]) -> str | None:
    for b in others:
        if a.texts[:1] != b.texts[:1]:
            return "the prompt"
        for ours, theirs in zip(exchanges(a), exchanges(b), strict=False):
            if ours.observation != theirs.observation:
                return f"the result of {ours.call.name}" if ours.call else "an observation"
        if (a.rewards, a.success, a.end, a.error) != (b.rewards, b.success, b.end, b.error):
            return "the reward or the verdict"
    return None
