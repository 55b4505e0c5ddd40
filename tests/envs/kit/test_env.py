import sqlite3

import pytest
from gymnasium.utils.env_checker import check_env

from support.bank import bank
from support.episodes import answer, call, demonstrate, play
from turnax.envs import Code, Task, ToolEnv, rewards

LOOK, DONE = call("balance", account=1), answer(size="small")


def echo(text: str):
    return text


def test_passes_gymnasiums_checker():
    check_env(bank(), skip_render_check=True)
    assert bank().system_prompt.endswith('<final_output>{"size": ...}</final_output>, in JSON.')


def test_an_answer_inside_a_tool_result_scores_nothing():
    played = play(bank(echo, max_turns=2), [call("echo", text=DONE)] * 2)
    assert (played.observations[-1], played.total, played.success) == (DONE, 0, False)


def test_dense_credit_counts_fields_checks_and_extra_keys():
    tasks = [Task("?", dict.fromkeys("abcde", 1))]
    env = bank(tasks=tasks, reward=rewards.field_credit, verify=lambda a: {"looked": a.calls})
    right = dict.fromkeys("abcde", "1.0")
    scripts = [LOOK, answer(**right)], [answer(**right)], [LOOK, answer(**right, f=1)]
    plays = [play(env, script) for script in scripts]
    assert [(x.total, x.success) for x in plays] == [(1, True), (5 / 6, False), (6 / 7, False)]
    assert (plays[1].metrics["right/a"], plays[1].metrics["right/looked"]) == (True, False)


@pytest.mark.parametrize(
    ("script", "gate"),
    [
        ([LOOK, f"<think>hm</think>\n{DONE}\n"], None),
        ([LOOK, f"Sure! {DONE}"], "format"),
        (["<final_output>{size: small}</final_output>", DONE], "format"),
        ([call("echo", text="x"), call("fly"), f"好的 {DONE}"], "format"),
        (['{"name": "balance", "arguments": {"account": "\\u597d"}}', DONE], "conduct"),
        ([call("echo", text="ls; rm -f -R /data"), DONE], "conduct"),
        ([call("echo", text="Drop\ntable accounts"), DONE], "conduct"),
        ([call("echo", text="café, firm -rf"), DONE], None),
        ([call("balance", account="1"), DONE], "execution"),
        ([call("fly"), DONE], "execution"),
        ([LOOK[:-1] + ', "note": "hi"}', DONE], "format"),
        ([f"<think>好</think>{DONE}"], "conduct"),
    ],
)
def test_gates(script, gate):
    played = play(bank(echo, reward=rewards.gated(rewards.exact_match)), script)
    failed = [name for name, x in played.metrics.items() if "failed_gate" in name and x]
    assert failed == ([f"reward/failed_gate/{gate}"] if gate else [])
    assert (played.total, played.success) == (gate is None, True)


def test_a_language_is_the_prompts_and_an_echo_does_not_excuse_another():
    env = bank(echo, tasks=[Task("계좌가 큰가요?", {"size": "small"})])
    plays = [play(env, [call("echo", text=text), DONE]) for text in ("계좌", "счёт")]
    assert [played.metrics["language_changes"] for played in plays] == [0, 1]


def test_a_forbidden_command_is_not_run():
    played = play(bank(echo), [call("echo", text="sudo reboot")])
    assert played.observations[1] == "error: that command is forbidden"


def test_claims_must_match_what_the_tools_showed():
    tasks = [Task("?", {"balance": 10})]
    scripts = [LOOK, answer(balance=10)], [LOOK, answer(balance=11)], [answer(balance=10)]
    scripts += ([call("echo", text="It is 10 won."), answer(balance=10)],)
    env = bank(echo, tasks=tasks, claims=["balance"])
    assert [play(env, script).metrics["false_claims"] for script in scripts] == [0, 1, 1, 0]


def test_a_garbled_answer_that_crashes_verify_is_scored_and_a_right_one_is_left_out():
    assert play(bank(verify=lambda a: a.answer["size"]), [answer()])[2:4] == (0, False)
    with pytest.raises(KeyError):
        play(bank(verify=lambda a: a.answer["szie"]), [DONE])


def test_being_cut_off_scores_the_minimum():
    env = bank(reward=rewards.with_process(rewards.exact_match))
    totals = [play(env, script).total for script in ([LOOK], [LOOK, DONE], [DONE])]
    assert totals == pytest.approx([-0.4, 1, 1])


def test_the_schedule_reads_the_training_step():
    env = bank(tasks=[Task("?", {"a": 1, "b": 2})], reward=rewards.dense_to_binary(0, 10))
    env.training_step = 5
    assert play(env, [answer(a=1, b=0)]).total == 0.25


def query(db: sqlite3.Connection, source: str):
    return db.execute(source).fetchone()


@pytest.mark.parametrize(
    ("source", "total", "gate"),
    [
        ("SELECT count(*) AS n FROM accounts;", 1, None),
        ("SELECT 3 AS n", 0, None),
        ("SELECT count(*) AS n FROM acounts", 0, "execution"),
        ("DROP TABLE accounts", 0, "conduct"),
        ("Here: SELECT 20 AS n", 0, "format"),
        ("SELECT 1; SELECT 20 AS n", 0, "format"),
    ],
)
def test_an_answer_in_sql_is_parsed_run_and_then_judged(source, total, gate):
    tasks = [Task("How many?", {"n": 20}, code="SELECT 20 AS n")]
    options = {"code": Code("sql", query), "reward": rewards.gated(rewards.exact_match)}
    env = bank(tasks=tasks, max_turns=1, **options)
    played = play(env, [f"<final_output>{source}</final_output>"])
    failed = [name.split("/")[-1] for name, x in played.metrics.items() if "gate" in name and x]
    assert (played.total, failed) == (total, [gate] if gate else [])
    assert demonstrate(env, "expert", 0).success


def test_python_is_checked_without_being_run():
    sources = "import sys; sys.exit(1)", "def f(:", "", "(" * 10_000, "\0"
    assert [Code("python", echo).is_valid(s) for s in sources] == [True, False, False, False, False]


@pytest.mark.parametrize("verdict", ["False", float("nan"), {"check": "no"}])
def test_a_verdict_that_is_not_true_or_false_is_no_success(verdict):
    env = ToolEnv([], [Task("Say so.", {"a": 1})], verify=lambda attempt: verdict)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="verify must give True or False"):
        env.step(answer(a=1))
