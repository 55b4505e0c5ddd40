"""Trial episodes on some training tasks, and the text from which the tiny policy learns words."""

from collections.abc import Iterable, Iterator

from turnax.experiments.core import seeding
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.runner import EnvRunner, demonstrate

TRIAL_TASKS = 256
_TURNS = 16
_LONGEST, _ENOUGH = 4000, 50_000  # characters, of one text and of all
_MOST_HANGS = 3  # since each may take the whole of `rollout.step_timeout`


def trials(runner: EnvRunner, starts: Iterable[Start]) -> Iterator[EnvRunner]:
    """Resets the runner to each start in turn, until too many of its episodes have hung."""
    hangs = 0
    for start in starts:
        yield runner.reset(start)
        hangs += (runner.episode.error or "").startswith(TimeoutError.__name__)
        if hangs == _MOST_HANGS:
            return


def sample_texts(spec: EnvSpec, demonstrator: str | None, timeout: float) -> list[str]:
    """Training tasks' prompts, and a demonstrator's episodes on them. No run's seed changes it."""
    texts, rng = [], seeding.generator("vocabulary")
    tasks = rng.permutation(spec.num_tasks("train"))[:TRIAL_TASKS].tolist()
    starts = (Start("train", task, task) for task in tasks)
    with GuardedEnv(spec, timeout) as env:
        for runner in trials(EnvRunner(env, min(spec.turn_limit, _TURNS)), starts):
            if demonstrator in spec.demonstrators:
                runner.run(demonstrate(str(demonstrator), runner, rng))
            if runner.episode.error:  # the rollouts will count and report that
                continue
            own = runner.opening[len(spec.messages([])) :]
            shown = [message["content"] for message in own] + runner.episode.texts[1:]
            texts += [text[:_LONGEST] for text in shown]
            if sum(map(len, texts)) > _ENOUGH:
                break
    return texts
