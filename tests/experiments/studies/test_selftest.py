"""That each check passes, and that it fails when what it checks is broken."""

import json

import pytest

from turnax.experiments.core.devices import choose_devices
from turnax.experiments.studies.selftest import checks, running
from turnax.experiments.training.learner import HostLearner
from turnax.scripts.cli import main


def passes(check):
    return all(error.value <= error.limit for error in check(choose_devices(2)))


@pytest.mark.parametrize("kernel", ["attend_pooled", "attend_dense"])
def test_a_kernel_that_ignores_the_prefix_fails(monkeypatch, kernel):
    assert passes(checks.attention)
    attend = getattr(checks, kernel)
    monkeypatch.setattr(
        checks, kernel, lambda q, own, view, _, how: attend(q, own, view, None, how)
    )
    assert not passes(checks.attention)


def test_a_trainer_that_ignores_the_temperature_fails(monkeypatch):
    score = HostLearner.score
    monkeypatch.setattr(
        HostLearner, "score", lambda self, weights, rows, _: score(self, weights, rows)
    )
    assert not passes(checks.sampler)


@pytest.mark.slow
def test_the_command_goes_on_after_a_failure_and_exits_1(monkeypatch, capsys):
    def crash(devices):
        raise RuntimeError("no driver")

    figures = {"step_seconds": 2.0, "recompile_seconds": 0}
    monkeypatch.setattr(running, "measure", lambda *_: figures)
    monkeypatch.setattr(running, "CHECKS", {"broken": crash, "gradient": checks.gradient})
    assert main(["selftest", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert [check["passed"] for check in result["checks"]] == [False, True, True]
    assert result["checks"][0]["detail"] == "RuntimeError: no driver"
    assert result["speed"]["step_seconds"] == 2


@pytest.mark.slow
def test_the_full_test_has_written_what_it_had_when_it_is_killed(monkeypatch, tmp_path):
    def killed(devices):
        raise KeyboardInterrupt

    measures = running._full_measures(choose_devices(1)) | {"last": killed}
    monkeypatch.setattr(running, "CHECKS", {})
    monkeypatch.setattr(running, "_speed", lambda _: 1 / 0)
    monkeypatch.setattr(running, "_full_measures", lambda _: measures)
    with pytest.raises(KeyboardInterrupt):
        running.selftest(full=True, out=tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    failed = [check["detail"] for check in result["checks"] if not check["passed"]]
    assert failed == ["ZeroDivisionError: division by zero"]
    assert (result["passed"], result["speed"], result["last"]) == (False, None, None)
    assert result["long_episodes"]["episodes"] == 16
    assert result["mapped_sweep"]["runs"] == 2
    assert "transformers" not in measures or result["transformers"]["update_tokens_per_second"] > 0
