import pytest

from support.runs import TOYS
from turnax.experiments import UserError
from turnax.experiments.config.schema import EnvConfig
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.episode import Start


def test_part_of_the_pool_is_held_out_when_the_environment_holds_out_none():
    ids = open_env_spec(EnvConfig(name=f"{TOYS}:Ascii")).task_ids
    assert (len(ids["eval"]), sorted([*ids["train"], *ids["eval"]])) == (4, list(range(20)))


def test_without_num_tasks_a_task_is_a_seed(tmp_path):
    (tmp_path / "seeded.py").write_text(
        "import gymnasium\n"
        "class Seeded(gymnasium.Env):\n"
        "    def reset(self, *, seed, options): return str(seed), {}\n"
    )
    source = open_env_spec(EnvConfig(name=f"{tmp_path}/seeded.py:Seeded"))
    env = source.make()
    train, held_out = (
        {source.reset(env, Start(s, i, i))[0] for i in range(source.num_tasks(s))}
        for s in ("train", "eval")
    )
    assert (len(held_out), train & held_out) == (256, set())
    assert source.reset(env, Start("train", 3, 1))[0] == source.reset(env, Start("train", 3, 2))[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gmae", {}, "Did you mean 'game'"),
        ("game", {"rewrad": "outcome"}, "Did you mean 'env.reward'"),
        ("game", {"reward": "winonly"}, "Did you mean 'win_only'"),
        ("ops", {"horizon": 51}, "env.horizon cannot be 51"),
        ("sop", {"dense_until": 90}, "must be below binary_from"),
        ("missing.py:make", {}, "there is no file"),
        (f"{TOYS}", {}, "name a function or class"),
        (f"{TOYS}:Asciii", {}, "Did you mean 'Ascii'"),
        (f"{TOYS}:not_an_env", {}, "must give a gymnasium.Env"),
    ],
)
def test_a_bad_name_or_option_is_explained(name, options, message):
    with pytest.raises(UserError, match=message):
        open_env_spec(EnvConfig(name=name, options=options))
