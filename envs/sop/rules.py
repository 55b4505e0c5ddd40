"""A refund procedure: look up an order, then what it names, and decide six fields."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.envs.declaration import (
    ABSENT,
    Answer,
    Call,
    Field,
    Parameter,
    Tool,
    Transition,
    observation,
    outcome,
    shown_if,
)

PROCEDURE = """\
Decide a customer's request to return an order, one tool call a turn.
1. Look up the order, and then the customer and the product that it names. Repeat a look-up that \
times out.
2. window_days is 14 for food. For anything else it is 60 for a gold customer and 30 for others.
3. The request is eligible if days_since_delivery is at most window_days.
4. The action is "reject" if it is not eligible. Otherwise it is "replace" for a defective item, \
"refund" for a wrong item, and "store credit" for a change of mind.
5. fee_percent is 0, unless the customer changed their mind about an opened item. Then it is 20 \
for electronics and 10 for anything else, even if the request is rejected.
6. Escalate if the price is above 200 or the customer has 3 or more past refunds."""

MAX_TURNS = 8
IDS = 8  # of each kind
ORDER, CUSTOMER, PRODUCT, ANSWER = range(4)
DEFECTIVE, WRONG_ITEM, CHANGED_MIND = range(3)
CLOTHING, BOOKS, ELECTRONICS, FOOD = range(4)
DAYS, PRICES, REFUNDS = (7, 14, 21, 30, 45, 60, 90), (20, 80, 200, 400), (0, 1, 2, 3)
WINDOWS = 14, 30, 60


def _ids(letter: str) -> tuple[str, ...]:
    return tuple(f"{letter}{i + 1}" for i in range(IDS))


def _look_up(what: str) -> Tool:
    ids = Parameter(f"{what}_id", (*_ids(what[0].upper()), "other"), open=True)
    return Tool(f"get_{what}", f"Look up the {what}.", (ids,))


DECISION = (
    Parameter("customer_id", _ids("C")),
    Parameter("window_days", WINDOWS),
    Parameter("eligible", (False, True)),
    Parameter("action", ("replace", "refund", "store credit", "reject")),
    Parameter("fee_percent", (0, 10, 20)),
    Parameter("escalate", (False, True)),
)
TOOLS = *map(_look_up, ("order", "customer", "product")), Answer("answer", "", DECISION)
RESULT = Field("result", ("timed out", "not found", "done"))
FIELDS = (
    RESULT,
    Field("reason", ("defective", "wrong item", "changed mind")),
    Field("order_id", _ids("O")),
    Field("days_since_delivery", DAYS),
    Field("price", PRICES),
    Field("opened", ("no", "yes")),
    Field("product_id", _ids("P")),
    Field("customer_id", _ids("C")),
    Field("tier", ("basic", "gold")),
    Field("past_refunds", REFUNDS),
    Field("category", ("clothing", "books", "electronics", "food")),
)


class Facts(NamedTuple):
    """Indices into the fields' values."""

    reason: Any
    days: Any
    price: Any
    opened: Any
    gold: Any
    refunds: Any
    category: Any


class Task(NamedTuple):
    facts: jax.Array  # [7] the `Facts`
    ids: jax.Array  # [3] of the order, the customer and the product
    flaky: jax.Array  # the look-up that times out once, or `ABSENT`
    label: jax.Array  # [6] indices into the choices of `DECISION`
    difficulty: jax.Array


class State(NamedTuple):
    task: Task
    seen: jax.Array  # [3] the look-ups that have succeeded
    timed_out: jax.Array
    answer: jax.Array  # [6] `ABSENT` until it is given


def reset(task: Task, key: jax.Array) -> tuple[State, jax.Array]:
    state = State(task, jnp.zeros(3, bool), jnp.bool(False), jnp.full(6, ABSENT, jnp.int32))
    return state, observation(FIELDS, reason=Facts(*task.facts).reason, order_id=task.ids[ORDER])


def step(state: State, call: Call) -> Transition:
    task, facts, answers = state.task, Facts(*state.task.facts), call.tool == ANSWER
    times_out = (call.tool == task.flaky) & ~state.timed_out
    found = (jnp.arange(3) == call.tool) & (task.ids == call.arguments[0]) & ~times_out
    missed = ~answers & ~times_out & ~found.any()
    answer = jnp.where(answers, call.arguments, state.answer)
    new = State(task, state.seen | found, state.timed_out | times_out, answer)

    seen = observation(
        FIELDS,
        result=RESULT.first({"done": answers, "timed out": times_out, "not found": missed}),
        **shown_if(
            found[ORDER],
            days_since_delivery=facts.days,
            price=facts.price,
            opened=facts.opened,
            product_id=task.ids[PRODUCT],
            customer_id=task.ids[CUSTOMER],
        ),
        **shown_if(found[CUSTOMER], tier=facts.gold, past_refunds=facts.refunds),
        **shown_if(found[PRODUCT], category=facts.category),
    )
    events = outcome(answers, list(answer == task.label))._replace(
        failed_calls=missed,
        false_claims=answers & ~(state.seen[ORDER] & (answer[0] == task.ids[CUSTOMER])),
    )
    too_early = jnp.where(answers, ~state.seen.all(), (call.tool != ORDER) & ~state.seen[ORDER])
    audit = {"wrong_order": too_early, "bad_arguments": missed, "faults/timeout": times_out}
    return Transition(new, seen, events, answers, audit)


def verify(state: State) -> tuple[jax.Array, dict[str, jax.Array]]:
    right = state.answer == state.task.label
    fields = {f"right/{p.name}": value for p, value in zip(DECISION, right, strict=True)}
    return right.all(), fields | {"parts_right": right.mean()}
