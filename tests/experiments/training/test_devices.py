import os

import jax
import pytest

from support.runs import quick_config
from turnax.experiments import UserError
from turnax.experiments.training import devices


def test_deterministic_sets_xlas_flag_once_beside_the_users(monkeypatch):
    jax.devices()  # so that this process keeps the flags that it has
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: False)
    devices.training_devices(quick_config())
    assert os.environ["XLA_FLAGS"] == "--mine"
    for _ in range(2):
        devices.training_devices(quick_config("deterministic=true"))
    assert os.environ["XLA_FLAGS"] == "--mine --xla_gpu_deterministic_ops=true"


def test_deterministic_is_refused_once_a_gpu_has_started_without_it(monkeypatch):
    assert devices.training_devices(quick_config()) == (jax.devices()[0],)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(UserError, match="Start it with XLA_FLAGS"):
        devices.training_devices(quick_config("deterministic=true"))
