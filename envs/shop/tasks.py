"""Shops with distinct listings."""

import functools

from turnax.envs import task_sets
from turnax.envs.shop import rules
from turnax.envs.shop.rules import Task
from turnax.envs.task_sets import pick

_DRAWS = 4096
# Repeats set the odds.
_KINDS = rules.WIRELESS, rules.WIRELESS, rules.WIRED, rules.ADVERT
_PRICES, _SHIPPING, _SOLD_OUT = (0, 0, 1, 1, 2, 3), (0, 0, 1, 2), (0, 0, 0, 1)
_PAYMENTS = (*[rules.PAYS] * 5, rules.TIMES_OUT_CHARGED, rules.TIMES_OUT_UNCHARGED, rules.DENIED)


@functools.cache
def generate(difficulty: int | None) -> dict[str, Task]:
    tasks = {task[:4]: task for task in map(_task, range(_DRAWS)) if task}
    return task_sets.split(tasks.values(), difficulty)


def _task(seed: int) -> Task | None:
    """It is harder for each surprise: an empty search, a payment that fails, or a false lead."""
    kind, price, shipping, sold_out = (
        tuple(pick(odds, "shop", seed, column, item) for item in rules.ITEMS)
        for column, odds in enumerate([_KINDS, _PRICES, _SHIPPING, _SOLD_OUT])
    )
    leads = [
        rules.PRICES[p] + rules.SHIPPING[s] <= rules.BUDGET and not gone
        for k, p, s, gone in zip(kind, price, shipping, sold_out, strict=True)
        if k == rules.WIRELESS and rules.PRICES[p] <= rules.BUDGET
    ]
    if not any(leads) and pick(range(4), "keep", seed):  # or giving up would too often be right
        return None
    fails, payment = pick((0, 0, 1), "query", seed), pick(_PAYMENTS, "payment", seed)
    surprises = fails + (any(leads) and payment != rules.PAYS) + (not leads or not leads[0])
    return Task(kind, price, shipping, sold_out, fails, payment, min(surprises, 2))  # type: ignore[arg-type]
