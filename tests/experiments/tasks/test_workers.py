import threading

import pytest

from support.runs import TOYS
from turnax.experiments.config.schema import EnvConfig
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.workers import EnvWorker


def new_worker(own_thread):
    return EnvWorker(open_env_spec(EnvConfig(name=f"{TOYS}:Ascii")), 60, own_thread)


def test_closing_does_not_wait_for_a_hung_tool_and_follows_it():
    release, closed, worker = threading.Event(), threading.Event(), new_worker(own_thread=True)
    worker.env.env.close = closed.set
    worker.start(release.wait, 60)
    worker.close()()
    assert not closed.is_set()
    release.set()
    assert closed.wait(60)


@pytest.mark.parametrize("own_thread", [True, False])
def test_an_error_reaches_whoever_waits(own_thread):
    with pytest.raises(ZeroDivisionError):
        new_worker(own_thread).start(lambda: 1 / 0)()
