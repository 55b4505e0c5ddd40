"""A small environment from the kit, with a switch for each flaw that check-env should find."""

import itertools
import sqlite3
from typing import Annotated, Literal

from pydantic import Field

from turnax.envs import Task, ToolEnv, tool

DATABASE = "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER);" + "".join(
    f"INSERT INTO accounts VALUES ({i}, {10 * i});" for i in range(20)
)


def balance(db: sqlite3.Connection, account: int):
    """An account's balance."""
    return db.execute("SELECT balance FROM accounts WHERE id = ?", [account]).fetchone()


@tool(effect="write")
def deposit(db: sqlite3.Connection, account: int, amount: Annotated[int, Field(gt=0)] = 1):
    db.execute("UPDATE accounts SET balance = balance + ? WHERE id = ?", [amount, account])
    return "ok"


@tool(effect="delete")
def close(db: sqlite3.Connection, account: int, why: Literal["fraud", "asked"] = "asked"):
    db.execute("DELETE FROM accounts WHERE id = ?", [account])


def size(i):
    return "large" if i >= 10 else "small"


def task(i, prompt="Is account {i} over 95?"):
    calls = [("balance", {"account": i}), ("close", {"account": i})]
    return Task(prompt.format(i=i, label=size(i)), {"size": size(i)}, solution=calls)


TASKS = [task(i) for i in range(20)]


def bank(*more, tasks=TASKS, **options):
    options = {"database": DATABASE, "allow": ["deposit", "close"]} | options
    return ToolEnv([balance, deposit, close, *more], tasks, **options)


_ticks, _shared = itertools.count(), []


def clock():
    return next(_ticks)


def classify(account: int):
    return {"account": account, "class": size(account)}


def peek():
    return len(TASKS)


def stub():
    pass


def broken(account: int):
    raise KeyError(account)


class Shared(ToolEnv):
    """Its instances share a list, which each reset empties."""

    def reset(self, **options):
        _shared.clear()
        return super().reset(**options)

    def step(self, action):
        _shared.append(action)
        return str(len(_shared)), *super().step(action)[1:]


def flawed(flaw: str = "none"):
    with_call = [
        Task(t.prompt, t.answer, solution=[(flaw, {"account": i})]) for i, t in enumerate(TASKS)
    ]
    return {
        "none": lambda: bank(faults={"timeout": 0.3, "permission": 0.3}),
        "clock": lambda: bank(clock),
        "shared": lambda: Shared([balance, close], TASKS, database=DATABASE, allow=["close"]),
        "classify": lambda: bank(classify, tasks=with_call),
        "prompt": lambda: bank(tasks=[task(i, "Account {i} is {label}.") for i in range(20)]),
        "number": lambda: bank(
            tasks=[Task(f"Half of {4 * i} is {2 * i}.", {"n": 2 * i}) for i in range(20)]
        ),
        "stub": lambda: bank(stub),
        "peek": lambda: bank(peek),
        "overlap": lambda: bank(eval_tasks=TASKS[8:12]),
        "broken": lambda: bank(broken, tasks=with_call),
        "one label": lambda: bank(tasks=TASKS[:10]),
        "impossible": lambda: bank(verify=lambda attempt: False),
        "generous": lambda: bank(reward=lambda events: events.answers),
        "fragile": lambda: bank(reward=lambda e: e.all_right / e.calls),
    }[flaw]()
