import os
from pathlib import Path

import pytest

from turnax.experiments.core.plugins import forget_plugins, load_plugin

POOLED = """
import multiprocessing, pathlib
from concurrent.futures import ProcessPoolExecutor
def work():
    import math
    return "MARK", pathlib.Path(__file__).name, math.floor(2.5)
def pooled(method):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context(method)) as pool:
        return pool.submit(work).result()
"""


def load(path, mark):
    path.parent.mkdir(exist_ok=True)
    path.write_text(POOLED.replace("MARK", mark), encoding="utf-8")
    return load_plugin(f"{path}:pooled")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("name", ["graders.py", "numpy.py", "signal.py"])
def test_workers_run_the_functions_of_files_with_any_name(tmp_path, monkeypatch, method, name):
    monkeypatch.chdir(tmp_path)
    first, second = load(Path(name), "é"), load(Path("other", name), "b")
    assert [first(method), second(method)] == [("é", name, 2), ("b", name, 2)]


def test_workers_run_the_version_that_was_loaded(tmp_path):
    path = tmp_path / "graders.py"
    load(path, "a")
    forget_plugins()
    old = load_plugin(f"{path}:pooled")
    path.write_text(POOLED.replace("MARK", "b"))
    os.utime(path, ns=(0, 0))
    new = load_plugin(f"{path}:pooled")
    assert [old("spawn")[0], new("spawn")[0]] == ["a", "b"]
