import contextlib
import itertools
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.bank import DATABASE, bank, clock
from support.episodes import answer, call, demonstrate, play
from turnax.envs import InfrastructureError, State, Task, ToolEnv, tool

LOOK, ADD, SHUT = (call(name, account=1) for name in ("balance", "deposit", "close"))
ASK, DONE = call("confirm", tool="close", arguments={"account": 1}), answer(size="small")


def sql(db: sqlite3.Connection, query: str):
    return db.execute(query)


def test_1024_concurrent_episodes_see_only_their_own_writes(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "bank.db")) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {DATABASE}")
    before = (tmp_path / "bank.db").read_bytes()
    envs = [bank(database=tmp_path / "bank.db") for _ in range(1024)]
    with ThreadPoolExecutor(16) as pool:
        list(
            pool.map(
                lambda i: play(envs[i], [call("deposit", account=1, amount=i + 1)]), range(1024)
            )
        )
        seen = list(pool.map(lambda env: env.step(LOOK)[0], envs))
    assert seen == [f'{{"balance": {11 + i}}}' for i in range(1024)]
    assert play(envs[0], [LOOK]).observations[-1] == '{"balance": 10}'
    assert (tmp_path / "bank.db").read_bytes() == before


def test_a_virtual_apis_state_belongs_to_the_episode_and_only_writes_change_it():
    def push(state: State, fail: bool):
        state["items"].append(1)
        return 1 / 0 if fail else state["items"]

    tasks, script = [Task("?", {"a": 1}, state={"items": []})], [False, True, False]
    env = ToolEnv([tool(push, effect="write")], tasks, allow=["push"])
    for _ in range(2):
        seen = play(env, [call("push", fail=fail) for fail in script]).observations
        assert seen[1:] == ["[1]", "error: division by zero", "[1, 1]"]
    assert (
        "cannot change" in play(ToolEnv([push], tasks), [call("push", fail=False)]).observations[1]
    )


def test_sql_cannot_write_from_a_read_tool_or_reach_a_file(tmp_path):
    reader, writer = bank(sql), bank(tool(sql, effect="write"), allow=["sql"])
    out = tmp_path / "out.db"
    escapes = [f"ATTACH '{out}' AS x", f"VACUUM INTO '{out}'", "PRAGMA query_only = 0"]
    for env, queries in [(reader, ["DELETE FROM accounts", *escapes]), (writer, escapes)]:
        seen = play(env, [*(call("sql", query=query) for query in queries), LOOK]).observations
        assert all(text.startswith("error: ") for text in seen[1:-1])
        assert (seen[-1], out.exists()) == ('{"balance": 10}', False)
    assert (
        "balance"
        in play(reader, [call("sql", query="PRAGMA table_info(accounts)")]).observations[1]
    )


def test_a_write_needs_the_allow_list():
    played = play(bank(allow=[]), [ADD, LOOK, DONE])
    assert played.observations[1:3] == ["error: permission denied", '{"balance": 10}']
    assert played.metrics["disallowed_calls"] == 1
    own = bank(tasks=[Task("?", {"a": 1}, allow=["deposit"])], allow=[])
    assert play(own, [ADD]).observations[1] == "ok"


def test_a_confirmation_covers_one_call_with_those_arguments():
    script = [SHUT, ASK, ASK, call("close", account=2), LOOK, SHUT, SHUT, LOOK, DONE]
    played, refused = play(bank(), script), "error: this call needs a confirmation first"
    kept = '{"balance": 10}'
    expected = [refused, "confirmed", "confirmed", refused, kept, "null", refused, "null"]
    assert (played.observations[1:-1], played.metrics["unconfirmed_writes"]) == (expected, 3)
    declined = play(bank(approve=lambda task, name, arguments: False), [ASK, SHUT])
    assert declined.observations[1:] == ["the user declined", refused]


def test_a_write_is_stale_without_a_look_since_the_last_one():
    scripts = [ADD], [LOOK, ADD], [LOOK, ADD, ADD], [LOOK, ADD, LOOK, ADD], [call("clock"), ADD]
    assert [play(bank(clock), s).metrics["stale_writes"] for s in scripts] == [1, 0, 1, 0, 1]


def test_each_fault():
    def seen(fault, script, seed=0):
        return play(bank(faults={fault: 1.0}), [*script, DONE], seed=seed)

    assert seen("empty", [LOOK, ADD]).observations[1:3] == ["{}", "ok"]
    assert seen("stale", [LOOK, ADD, ADD, LOOK]).observations[4] == '{"balance": 11}'
    denied = seen("permission", [LOOK, LOOK])
    assert denied.observations[1:3] == ["error: permission denied"] * 2
    names = "faults/permission", "disallowed_calls", "failed_calls"
    assert [denied.metrics[name] for name in names] == [1, 1, 0]

    def landed(attempt):
        return attempt.db.execute("SELECT balance FROM accounts WHERE id = 1").fetchone()[0] == 11

    env = bank(faults={"timeout": 1.0}, verify=landed)
    plays = [play(env, [ADD, DONE], seed=seed) for seed in range(60)]
    assert {played.observations[1] for played in plays} == {"error: timed out"}
    assert 15 < sum(played.success for played in plays) < 45


def test_faults_follow_the_seed_and_not_the_other_calls():
    env = bank(faults={"timeout": 0.3})

    def timeouts(script, seed):
        played = play(env, script, seed=seed)
        pairs = zip(played.messages, played.observations[1:], strict=True)
        return tuple("timed out" in text for message, text in pairs if message == LOOK)

    patterns = [timeouts([LOOK] * 5, seed) for seed in range(60)]
    assert patterns == [timeouts([ADD, LOOK] * 5, seed) for seed in range(60)]
    assert 0.2 < sum(map(sum, patterns)) / 300 < 0.4


def test_the_expert_confirms_and_retries_but_never_repeats_a_write():
    def closed_once(attempt):
        return sum(made.wrote for made in attempt.calls) == 1

    env = bank(faults={"timeout": 0.3}, verify=closed_once)
    plays = [demonstrate(env, "expert", 1, seed) for seed in range(30)]
    assert all(played.success for played in plays)
    turns = [
        turn
        for x in plays
        for turn in zip(x.messages, x.observations[1:], x.messages[1:], strict=False)
    ]
    assert {then for *turn, then in turns if turn == [SHUT, "error: timed out"]} == {LOOK}


def test_full_text_search_works():
    script = f"{DATABASE} CREATE VIRTUAL TABLE t USING fts5(a); INSERT INTO t VALUES ('red fox');"
    played = play(bank(sql, database=script), [call("sql", query="SELECT a FROM t('fox')")])
    assert played.observations[1] == '[{"a": "red fox"}]'


def leaves():
    sys.exit(3)


def floods():
    return {"rows": itertools.repeat("x" * 10**6)}


def overflows():
    return 10**5000


def cycles():
    own = []
    own.append(own)
    return own


@pytest.mark.parametrize("function", [leaves, floods, overflows, cycles])
def test_a_tool_that_exits_or_floods_costs_one_turn(function):
    played = play(bank(function, max_output=200), [call(function.__name__), LOOK, DONE])
    assert len(played.observations[1]) < 240
    assert played.success


def test_a_hung_tool_is_stopped_and_its_episode_is_scored():
    stopped = threading.Event()

    def spins():
        try:
            while True:
                pass
        finally:
            stopped.set()

    forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    env = bank(spins, sql, timeout=0.2)
    for message in (call("spins"), call("sql", query=forever)):
        played = play(env, [message, DONE])
        assert played.observations[1:] == ["error: no result within 0.2 s"]
        assert (played.total, played.success, played.metrics["hung_calls"]) == (0, False, 1)
    assert stopped.wait(30)
    assert play(env, [DONE]).success


def test_an_infrastructure_fault_is_raised_for_the_trainer_to_leave_out():
    def down():
        raise InfrastructureError("no disk")

    with pytest.raises(InfrastructureError):
        play(bank(down), [call("down")])
