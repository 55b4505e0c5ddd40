"""Who is to blame when a reward function gives no number, and what that costs the others."""

import asyncio
import itertools
import json
import math
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from turnax.algos.trajectory import End
from turnax.envs import InfrastructureError
from turnax.experiments.config.loading import load_env_config
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.episode import NO_REWARD, Action, Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.runner import EnvRunner

TRIAL = "I do not know."
SCORED, SPOILED, LOST = End.FINISHED, End.AGENT_ERROR, End.ENV_ERROR


def for_trl(score):
    return lambda completions, n, **_: list(map(score, completions, n))


def for_verl(score):
    return lambda solution_str, ground_truth: score(solution_str, ground_truth)


def for_async_trl(score):
    async def function(completions, n, **_):
        return list(map(score, completions, n))

    return function


def for_async_verl(score):
    async def function(solution_str, ground_truth):
        return score(solution_str, ground_truth)

    return function


each_style = pytest.mark.parametrize("style", [for_trl, for_verl, for_async_trl, for_async_verl])


@pytest.fixture
def grader(tmp_path, monkeypatch):
    """Opens a dataset with these functions, and returns what scores groups of answers in it."""
    module = types.ModuleType("graders")
    monkeypatch.setitem(sys.modules, "graders", module)
    monkeypatch.chdir(tmp_path)
    for name, numbers in [("train", range(8)), ("held", [100])]:
        rows = [{"prompt": f"q{n}", "n": n, "reward_model": {"ground_truth": n}} for n in numbers]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def open_with(*rewards, success=None, timeout=60):
        vars(module).update({f"r{i}": x for i, x in enumerate(rewards)}, success=success)
        names = [f"graders:r{i}" for i in range(len(rewards))]
        options = [f"env.reward={json.dumps(names)}", "env.eval_tasks=held.jsonl"]
        options += ["env.success=graders:success"] if success else []
        spec = open_env_spec(load_env_config("train.jsonl", options), timeout)
        task_of = {row.columns["n"]: i for i, row in enumerate(spec.dataset.tasks["train"])}

        def score(*groups):
            answers = [
                (Start("train", task_of[n], 0), x) for n, group in enumerate(groups) for x in group
            ]
            with GuardedEnv(spec, 60) as env:
                episodes = [EnvRunner(env, 1).reset(s).run([Action(x)]).episode for s, x in answers]
            spec.score([start for start, _ in answers], episodes)
            return episodes

        return score

    return open_with


def number(text, _):
    return 0.0 if text == TRIAL else float(text)


def ends(episodes):
    return [episode.end for episode in episodes]


def raising(error):
    def fail():
        raise error

    return fail


def spin():
    while True:
        pass


@each_style
@pytest.mark.parametrize(
    "fail",
    [
        raising(ValueError()),
        raising(TimeoutError()),
        raising(ConnectionError()),
        raising(asyncio.CancelledError()),
        sys.exit,
        lambda: math.inf,
        lambda: math.nan,
        lambda: None,
    ],
)
def test_an_answer_that_breaks_the_reward_is_spoiled_and_keeps_its_verdict(grader, style, fail):
    reward = style(lambda text, n: fail() if text == "bad" else number(text, n))
    score = grader(reward, success=for_trl(lambda text, n: n == 1))
    episodes = score(["1", "bad"], ["bad"], ["3"])
    assert ends(episodes) == [SCORED, SPOILED, SPOILED, SCORED]
    assert [episode.total_reward for episode in episodes] == [1, 0, 0, 3]
    assert [episode.verdict for episode in episodes] == [False, False, True, False]


@pytest.mark.parametrize(
    ("style", "hang"),
    [
        (for_trl, threading.Event().wait),
        (for_verl, threading.Event().wait),
        (for_verl, lambda: re.match(r"(a+)+$", "a" * 99 + "b")),  # which holds the GIL
        (for_async_trl, spin),
        (for_async_verl, spin),
        (for_async_verl, threading.Event().wait),
    ],
)
def test_a_hang_costs_only_its_own_episode(grader, style, hang):
    score = grader(style(lambda x, n: hang() if x == "bad" else number(x, n)), timeout=0.3)
    episodes = score(["1", "bad", "2"], ["3"])
    assert ends(episodes) == [SCORED, SPOILED, SCORED, SCORED]
    assert "rollout.step_timeout" in episodes[1].error


def test_a_hang_ends_when_training_is_not_on_the_main_thread(grader):
    score = grader(for_verl(lambda x, n: spin() if x == "bad" else number(x, n)), timeout=0.3)
    with ThreadPoolExecutor(1) as pool:
        assert ends(pool.submit(score, ["1", "bad"]).result()) == [SCORED, SPOILED]


def test_a_function_that_swallows_the_interrupt_is_interrupted_again(grader):
    def patient(text, n):
        try:
            return spin() if text == "bad" else number(text, n)
        except BaseException:
            return -1.0

    episodes = grader(for_trl(patient), timeout=0.2)(["bad", "bad"])
    assert [episode.total_reward for episode in episodes] == [-1, -1]


@each_style
@pytest.mark.parametrize("fail", [raising(KeyError("choices")), lambda: None])
@pytest.mark.parametrize("is_verifier", [True, False])
def test_an_outage_is_lost_even_if_the_function_still_rejects_junk(
    grader, style, fail, is_verifier
):
    def judge(text, _):
        if text != "right":
            return False
        return True if is_up else fail()

    is_up = True
    steady, flaky = for_trl(lambda *_: True), style(judge)
    score = grader(steady, success=flaky) if is_verifier else grader(flaky, success=steady)
    assert ends(score(["right", "junk"])) == [SCORED, SCORED]
    is_up = False
    junk, right = score(["junk", "right"])
    assert (junk.end, right.end) == (SCORED, LOST)
    assert right.verdict is (None if is_verifier else True)


@each_style
def test_an_outage_with_hangs_does_not_cost_a_timeout_for_each_episode(grader, style):
    calls = []

    def judge(text, n):
        calls.append(text)
        return number(text, n) if is_up else spin()

    async def waiting(solution_str, ground_truth):
        if is_up:
            return 0.0
        calls.append(solution_str)
        return await asyncio.Event().wait()

    is_up = True
    score = grader(waiting if style is for_async_verl else style(judge), timeout=0.2)
    is_up = False
    calls.clear()
    assert ends(score(*[["1", "2"]] * 8)) == [LOST] * 16
    assert len(calls) <= (17 if style is for_async_verl else 3)  # of which 16 wait at once


@each_style
def test_a_passing_outage_is_never_blamed_on_the_agent(grader, style):
    def judge(text, n):
        if next(calls) in down:
            raise ConnectionError
        return number(text, n)

    rng = np.random.default_rng(0)
    for first, length in [(0, 1), (0, 2), *rng.integers(0, 12, (20, 2)).tolist()]:
        calls, down = itertools.count(), ()
        score = grader(style(judge))
        calls, down = itertools.count(), range(first, first + length)
        episodes = score(*[["1", "2"]] * 4)
        assert set(ends(episodes)) <= ({SCORED} if length <= 2 else {SCORED, LOST})
        assert all(e.total_reward == float(e.texts[1]) for e in episodes if e.end == SCORED)


def test_an_outage_ends_the_tries_even_between_answers_that_need_no_service(grader):
    calls = []

    def judge(text, _):
        calls.append(text)
        if text == "right" and not is_up:
            raise TimeoutError
        return text == "right"

    is_up = True
    score = grader(for_verl(judge))
    score(["right"])
    is_up = False
    assert SPOILED not in ends(score(["right", "junk"] * 50))
    assert len(calls) < 20


def test_the_others_are_still_compared_in_one_batch_or_else_in_their_groups(grader):
    def centred(completions, **_):
        values = np.array([number(text, 0) for text in completions])
        return values - values.mean()

    def in_pairs(completions, **_):
        assert len(completions) <= 2
        return centred(completions)

    for function, rewards in [(centred, [-3, 0, -1, 1, 3]), (in_pairs, [-1, 0, 1, -1, 1])]:
        episodes = grader(function)(["1", "bad", "3"], ["5", "7"])
        assert [episode.total_reward for episode in episodes] == rewards


@each_style
@pytest.mark.parametrize("fail", [raising(TypeError()), lambda: None])
def test_a_row_that_no_answer_can_score_is_lost(grader, style, fail):
    score = grader(style(lambda text, n: fail() if n == 1 else number(text, n)))
    episodes = score(["1"], ["1", "2"])
    assert ends(episodes) == [SCORED, LOST, LOST]
    assert episodes[1].error.startswith(NO_REWARD)


def test_none_dodges_no_penalty_and_otherwise_adds_nothing(grader):
    def reads(text):
        return float(text) if text.isdigit() else None

    base = for_trl(lambda *_: 10)
    bonus = for_trl(lambda text, n: reads(text))
    penalty = for_trl(lambda text, n: None if n == 2 else reads(text) and -reads(text))
    groups = ["1", "4", "junk"], ["junk"], ["1"]
    assert [e.total_reward for e in grader(base, bonus)(*groups)] == [11, 14, 10, 10, 11]
    assert [e.total_reward for e in grader(base, penalty)(*groups)] == [9, 6, 6, 6, 10]


def test_a_verifier_that_gives_nothing_for_an_answer_cannot_take_it_out_of_the_rate(grader):
    verifier = for_trl(lambda text, n: text == "7" if text.isdigit() and n != 2 else None)
    score = grader(for_trl(lambda *_: 1), success=verifier)
    episodes = score(["7"], ["seven"], ["7"])
    assert ends(episodes) == [SCORED, SPOILED, LOST]
    assert [episode.verdict for episode in episodes] == [True, None, None]
    assert ends(score(["seven"], ["seven"])) == [SPOILED, SPOILED]


def test_async_functions_and_their_episodes_run_at_once_on_one_loop(grader):
    loops, meeting = set(), asyncio.Barrier(5)

    async def meet(text):
        loops.add(asyncio.get_running_loop())
        if text != TRIAL:
            await meeting.wait()
        return 1.0

    async def batch(completions, **_):
        return [await meet(completions[0])] * len(completions)

    async def each(solution_str, ground_truth):
        return await meet(solution_str)

    score = grader(batch, each, success=batch, timeout=5)
    for _ in range(2):
        assert [episode.total_reward for episode in score(["a", "b", "c"])] == [2, 2, 2]
    assert len(loops) == 1


@each_style
def test_a_function_may_say_that_its_failure_is_an_outage(grader, style):
    def score(text, n):
        if text == "2":
            raise InfrastructureError("the judge for long answers is down")
        return number(text, n)

    assert ends(grader(style(score))(["1", "2", "x"])) == [SCORED, LOST, SPOILED]
