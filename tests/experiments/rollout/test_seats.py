import threading

import pytest

from support.toy_envs import Ascii
from turnax.experiments.rollout.seats import Seat


def test_closing_does_not_wait_for_a_hung_tool_and_follows_it():
    release, closed, seat = threading.Event(), threading.Event(), Seat(Ascii, own_thread=True)
    seat.env.close = closed.set
    seat.start(release.wait, 60)
    seat.close()()
    assert not closed.is_set()
    release.set()
    assert closed.wait(60)


@pytest.mark.parametrize("own_thread", [True, False])
def test_an_error_reaches_whoever_waits(own_thread):
    with pytest.raises(ZeroDivisionError):
        Seat(Ascii, own_thread).start(lambda: 1 / 0)()
