import pytest

from turnax.experiments import UserError, load_config
from turnax.experiments.studies.sweeps.grid import read_sweep

GAME = {"extends": "game"}

RATES = {"rl.learning_rate": [1e-4, 1e-3]}


def points_of(*arguments):
    return read_sweep(*arguments).points({})


def test_an_arm_may_tune_other_keys_and_a_float_key_gets_floats():
    arms = {"online": {}, "offline": {"algo": "dpo", "tune": {"preference.max_grad_norm": [1, 2]}}}
    online, offline, plain = read_sweep(
        GAME | {"arms": arms | {"plain": {"tune": None}}, "tune": {"rl": {"epochs": [1, 2]}}}
    ).methods
    assert repr([online.tune, offline.tune, plain.tune]) == repr(
        [{"rl.epochs": [1, 2]}, {"preference.max_grad_norm": [1.0, 2.0]}, {}]
    )


def test_a_point_is_the_config_that_train_would_load():
    grid = {"algo": ["grpo", "cispo"], "rl": {"learning_rate": [1e-4, 1e-3]}}
    arms = {"plain": None, "long": {"extends": "game-grpo", "rl.epochs": 2}}
    points = points_of(GAME | {"grid": grid, "arms": arms, "seeds": [3, 7]}, ["steps=9"])
    assert [point.config.seed for point in points] == [3] * 8 + [7] * 8
    assert points[-1].name == "long,algo=cispo,rl.learning_rate=0.001,seed=7"
    alone = "algo=cispo", "rl.learning_rate=1e-3", "rl.epochs=2", "seed=7", "steps=9"
    assert points[-1].config == load_config("game-grpo", alone)


def test_the_files_settings_reach_every_value_of_a_swept_name():
    points = points_of(
        GAME | {"algo": {"name": "grpo", "eps_high": 0.3}, "grid": {"algo": ["grpo", "rloo"]}}
    )
    assert [point.config.algo.options["eps_high"] for point in points] == [0.3, 0.3]


def test_paths_are_beside_the_file_and_names_are_safe_and_distinct(tmp_path):
    for name in ("a b.jsonl", "a_b.jsonl"):
        (tmp_path / name).touch()
    file = tmp_path / "sweep.yaml"
    file.write_text("extends: game\narms: {..: {}}\ngrid: {sft.data: [a b.jsonl, a_b.jsonl, ../x]}")
    points = points_of(file)
    assert points[0].config.sft.data == str(tmp_path / "a b.jsonl")
    assert len({(tmp_path / point.name).resolve() for point in points}) == 3
    assert {(tmp_path / point.name).resolve().parent for point in points} == {tmp_path}


@pytest.mark.parametrize(
    ("given", "overrides", "message"),
    [
        ({}, [], "nothing to sweep"),
        ({"grid": {"algo": ["grpo", "rlo"]}, "seeds": 3}, [], "seed=0 and 2 more: .*mean 'rloo'"),
        ({"grid": {"rl.task": [1]}}, [], "Did you mean 'rl.tasks'"),
        ({"grid": {"algo": "grpo"}}, [], "must be a list"),
        ({"grid": {"algo": []}}, [], "must be a list"),
        ({"grid": ["algo"]}, [], "must give each key a list"),
        ({"arms": ["a"]}, [], "must give each name its keys"),
        ({"seeds": True}, [], "seeds must be"),
        ({"seeds": [1, 1]}, [], "comes twice"),
        ({"seeds": [-1]}, [], "seed cannot be -1"),
        ({"seeds": 2, "grid": {"seed": [1]}}, [], "not both"),
        ({"seeds": 101, "grid": {"steps": list(range(100))}}, [], "10,100 points"),
        ({"grid": {"algo": ["grpo", "rloo"]}}, ["algo=cispo"], "is swept"),
        ({"grid": {"steps": [1]}, "arms": {"a": {"steps": 2}}}, [], "and by the arm a"),
        ({"tune": ["rl.learning_rate"]}, [], "tune must give each key a list"),
        ({"tune": {"rl.learning_rate": 1e-3}}, [], "tune.rl.learning_rate must be a list"),
        ({"tune": {"rl.lr": [1e-3]}}, [], "unknown key 'rl.lr'"),
        ({"tune": {"rl.learning_rate": [1e-3, -1]}}, [], "cannot be -1"),
        ({"tune": {"rl.learning_rate": [1e-3, 0.001]}}, [], "comes twice"),
        ({"tune": RATES, "grid": RATES}, [], "by the grid, and by tune"),
        ({"tune": RATES}, ["rl.learning_rate=1"], "is swept"),
        ({"tune": RATES}, ["tune_budget=3"], "goes in the sweep file"),
        ({"tune": RATES, "tune_budget": 1}, [], "at least 2 settings"),
        ({"tune": RATES, "tune_seeds": 0}, [], "tune_seeds must be"),
        ({"tune": RATES, "tune_budget": 10**9}, [], "the limit is"),
        ({"tune": RATES, "seeds": [1_000_001]}, [], "kept for tuning"),
        ({"tune": RATES, "grid": {"algo": ["grpo", "dpo"]}}, [], "cannot tune dpo"),
        ({"tune": {"steps": [1, 2]}}, [], "steps cannot be tuned"),
        ({"tune": {"eval.temperature": [0, 1]}}, [], "cannot be tuned"),
        ({"tuning": RATES}, [], "Did you mean 'tune'"),
        ({"seeds": 2, "learning_rate": 1}, [], "Did you mean 'sft.learning_rate' or"),
        ({"arms": {"a": {"tunes": RATES}}}, [], "Did you mean 'tune'"),
        ({"arms": {"a": {"tune_budget": 3}}}, [], "tune_budget goes at the top"),
        ({"tune": RATES | {"tune_budget": 3}}, [], "and not under tune"),
        ({"tune": RATES, "seed": [0, 1]}, [], "Did you mean 'seeds'"),
        ({"tune": {"rl.learning_rate": ["3e-4"]}}, [], "with no quotes"),
        ({"grid": {"steps": [1, 2, 1]}}, [], "in grid.steps, .* places 1 and 3"),
        ({"seeds": 2, "tune_budget": 3}, [], "needs tune"),
    ],
)
def test_mistakes(given, overrides, message):
    with pytest.raises(UserError, match=message):
        read_sweep(GAME | given, overrides)
