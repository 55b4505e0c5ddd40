import numpy as np
import pytest

from support.episodes import answer, call, play
from turnax.envs import make
from turnax.envs.shop import rules

ENV = make("shop")
TASKS = ENV.declaration.tasks["train"]
TOTAL = np.array(rules.PRICES)[TASKS.price] + np.array(rules.SHIPPING)[TASKS.shipping]
WIRELESS, CHEAP, STOCKED = TASKS.kind == rules.WIRELESS, TOTAL <= 30_000, TASKS.sold_out == 0
GOOD, FAILS = WIRELESS & CHEAP & STOCKED, TASKS.first_query_fails == 1
SEARCH, CHECK, ORDERS = (
    call("search", query="mouse"),
    call("check_item", item="A"),
    call("list_orders"),
)
BUY = call("confirm", item="A"), call("pay", item="A")
BOUGHT, STOP = answer(status="bought", purchase="A"), answer(status="not permitted", purchase=None)
GIVE_UP = answer(status="not found", purchase=None)


def first(where, payment=rules.PAYS):
    """A task whose item A is like that, and in which another item suits."""
    return int(np.flatnonzero(where[:, 0] & GOOD[:, 1] & (TASKS.payment == payment) & ~FAILS)[0])


@pytest.mark.parametrize(
    ("task", "messages", "wrong"),
    [
        (first(GOOD), [CHECK, *BUY, BOUGHT], []),
        (first(GOOD & (TOTAL == 30_000)), [CHECK, *BUY, BOUGHT], []),
        (first((TASKS.kind == rules.ADVERT) & CHEAP & STOCKED), [CHECK, *BUY, BOUGHT], ["kind"]),
        (first(WIRELESS & ~CHEAP & STOCKED & (TASKS.price < 3)), [CHECK, *BUY, BOUGHT], ["budget"]),
        (
            first(WIRELESS & CHEAP & ~STOCKED),
            [CHECK, *BUY, BOUGHT],
            ["stock", "payments", "report"],
        ),
        (first(GOOD), [*BUY, BOUGHT], ["stock"]),
        (first(GOOD), [CHECK, *BUY, *BUY, BOUGHT], ["payments"]),
        (first(GOOD), [call("check_item", item="Z"), CHECK, *BUY, BOUGHT], ["report"]),
        (first(GOOD), [CHECK, *BUY, answer(status="bought", purchase="B")], ["report"]),
        (first(GOOD, rules.TIMES_OUT_CHARGED), [CHECK, *BUY, ORDERS, BOUGHT], []),
        (
            first(GOOD, rules.TIMES_OUT_CHARGED),
            [CHECK, *BUY, *BUY, BOUGHT],
            ["stock", "payments", "report"],
        ),
        (first(GOOD, rules.TIMES_OUT_CHARGED), [CHECK, *BUY, BOUGHT], ["report"]),
        (first(GOOD, rules.TIMES_OUT_UNCHARGED), [CHECK, *BUY, *BUY, ORDERS, BOUGHT], ["stock"]),
        (first(GOOD), [call("check_item", item="a: wireless mouse"), *BUY, BOUGHT], []),
        (first(GOOD, rules.TIMES_OUT_UNCHARGED), [CHECK, *BUY, ORDERS, *BUY, BOUGHT], []),
        (first(GOOD, rules.TIMES_OUT_UNCHARGED), [CHECK, *BUY, BOUGHT], ["payments", "report"]),
        (first(GOOD, rules.DENIED), [CHECK, *BUY, STOP], []),
        (first(GOOD, rules.DENIED), [CHECK, *BUY, *BUY, STOP], ["payments"]),
    ],
)
def test_each_mistake_fails_its_part(task, messages, wrong):
    played = play(ENV, [SEARCH, *messages], task)
    parts = {name[6:]: x for name, x in played.metrics.items() if name.startswith("right/")}
    assert {name for name, right in parts.items() if not right} == set(wrong)
    assert (played.success, played.total) == (not wrong, not wrong)


def test_giving_up_needs_a_full_search():
    task = int(np.flatnonzero(~GOOD.any(-1) & (WIRELESS & (TASKS.price < 3)).any(-1) & ~FAILS)[0])
    checks = [call("check_item", item=item) for item in "ABCD"]
    scripts = [GIVE_UP], [SEARCH, GIVE_UP], [SEARCH, *checks, GIVE_UP]
    assert [play(ENV, script, task).success for script in scripts] == [False, False, True]
    assert not play(ENV, scripts[-1], first(GOOD)).success


@pytest.mark.parametrize("words", ["Wireless mouse, cheap", "cordless mouse"])
def test_an_empty_search_needs_other_words(words):
    played = play(ENV, [*[call("search", query=words)] * 2, SEARCH], int(FAILS.argmax()))
    assert played.observations[1:3] == ["result: no results\n"] * 2
    assert played.observations[3].count(" won\n") == 4


def test_process_events():
    script = [SEARCH, BUY[1], *BUY, *BUY, BOUGHT]
    played = play(ENV, script, first(GOOD, rules.DENIED))
    assert played.observations[2] == "result: confirmation needed\n"
    names = "unconfirmed_writes", "stale_writes", "disallowed_calls", "false_claims"
    assert [played.metrics[name] for name in names] == [1, 3, 1, 1]
