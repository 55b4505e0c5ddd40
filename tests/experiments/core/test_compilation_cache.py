import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax
from turnax.experiments.core.compilation_cache import use_compilation_cache
use_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""


@pytest.mark.parametrize(
    ("settings", "used"),
    [
        ({}, {"home"}),
        ({"JAX_COMPILATION_CACHE_DIR": "own"}, {"own"}),
        ({"JAX_ENABLE_COMPILATION_CACHE": "false"}, set()),
    ],
)
def test_programs_are_kept_where_the_user_wants_them(tmp_path, settings, used):
    env = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "home")} | settings
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, check=True)
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*-cache")} == used
