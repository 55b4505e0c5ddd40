import asyncio
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from turnax.envs.kit.faults import Faults
from turnax.envs.kit.session import Rules, Session
from turnax.envs.kit.tools import tool
from turnax.envs.kit.world import World, read_database


def call(function, timeout=5.0, database=None):
    tools = {"own": tool(function)}
    rules = Rules(tools, tools, lambda *_: True, (), Faults(), timeout, 100)
    return Session(rules, World(database, {}), 0).call("own", {})


def call_at_once(functions, timeout=5.0):
    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(lambda function: call(function, timeout), functions))


async def loop_id():
    return id(asyncio.get_running_loop())


def test_async_tools_of_different_episodes_meet_on_one_loop():
    meeting = asyncio.Barrier(3)

    async def meet():
        await meeting.wait()
        return await loop_id()

    results = [x.result for _ in range(2) for x in call_at_once([meet] * 3)]
    assert results == [call(loop_id).result] * 6


def test_an_async_tool_can_use_the_database():
    async def count(db: sqlite3.Connection):
        return db.execute("SELECT count(*) FROM t").fetchone()[0]

    assert call(count, database=read_database("CREATE TABLE t (x)")).result == 0


def test_waiting_for_a_tool_that_blocks_the_loop_is_not_a_hang():
    async def blocks():
        time.sleep(0.1)
        return "done"

    assert [x.result for x in call_at_once([blocks] * 10, timeout=0.6)] == ["done"] * 10


async def waits():
    await asyncio.Event().wait()


async def waits_for_a_thread():
    await asyncio.to_thread(threading.Event().wait)


async def spins():
    while True:
        pass


async def spins_in_a_child():
    await asyncio.gather(spins())


async def exits():
    sys.exit(0)


@pytest.mark.parametrize("function", [waits, waits_for_a_thread, spins, spins_in_a_child, exits])
def test_the_loop_outlives_a_tool_that_hangs_or_exits(function):
    before = call(loop_id).result
    assert call(function, timeout=0.2).error == ("raised" if function is exits else "hung")
    assert call(loop_id).result == before


def test_calls_behind_a_tool_that_blocks_for_good_go_to_a_new_loop():
    blocked = threading.Event()

    async def blocks():
        blocked.set()
        threading.Event().wait()

    def later():
        blocked.wait()
        return loop_id()

    first, second = call_at_once([blocks, later], timeout=0.3)
    assert (first.error, second.result) == ("hung", call(loop_id).result)
