import itertools

import gymnasium
import pytest

from turnax.experiments import UserError, check_env
from turnax.experiments.config.schema import EnvConfig
from turnax.experiments.tasks.checks.scripts import run_script, started
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.guard import GuardedEnv

TOY_TEXT = [name for name, x in gymnasium.registry.items() if "toy_text" in str(x.entry_point)]


def play(name, script, max_turns=None, **options):
    with GuardedEnv(open_env_spec(EnvConfig(name=name, options=options)), 60) as env:
        return run_script(started(env, Start("train", 0, 0), max_turns), script)


@pytest.mark.parametrize("name", [*TOY_TEXT, "CartPole-v1"])
def test_text_plays_as_the_environment_itself_does(name):
    env, plain = open_env_spec(EnvConfig(name=name)).make(), gymnasium.make(name)
    for seed in range(20):
        env.reset(seed=seed), plain.reset(seed=seed), plain.action_space.seed(seed)
        for _ in range(30):
            action = plain.action_space.sample()
            ours, theirs = env.step(str(action)), plain.step(action)
            assert ours[1:4] == theirs[1:4]
            assert "\x1b" not in ours[0]
            if ours[2]:
                break


def test_the_way_across_the_lake_succeeds_however_it_is_worded():
    script = ["1", "Down.", "<think>left?</think>[2]", "I will move\nright", "action: 1", "RIGHT"]
    episode = play("FrozenLake-v1", script, is_slippery=False)
    assert (episode.success, episode.total_reward, episode.metrics["valid_calls"]) == (True, 1, 1)
    assert (
        episode.texts[4] == "SFFF\nFHFH\nFFFH\nHFFG\nThe red marker is on line 3, at character 1."
    )
    assert not play("FrozenLake-v1", ["1", "2"], is_slippery=False).success  # a hole ends it too


@pytest.mark.parametrize("message", ["", "banana", "4", "-1", "1.5", "12", "left or right", "1 2"])
def test_an_invalid_action_is_scored_and_moves_nothing(message):
    episode = play("FrozenLake-v1", [message], 1, invalid_reward=-0.5)
    assert (episode.error, episode.success, episode.metrics["valid_calls"]) == (None, False, 0)
    assert episode.texts[2].endswith(episode.texts[0])
    assert episode.total_reward <= -0.5


def test_neither_nonsense_nor_being_cut_off_saves_the_cost_of_steps():
    wandering = play("CliffWalking-v1", itertools.repeat("left")).total_reward
    assert play("CliffWalking-v1", itertools.repeat("left"), 3).total_reward == wandering == -100
    assert play("CliffWalking-v1", itertools.repeat("?"), 3).total_reward < wandering
    assert play("CliffWalking-v1", ["up", *["right"] * 11, "down"]).success


def test_taxis_colours_become_words_that_tell_its_states_apart():
    env = open_env_spec(EnvConfig(name=next(x for x in TOY_TEXT if "Taxi" in x))).make()
    seen = {(env.reset(seed=seed)[0], env.unwrapped.s) for seed in range(1000)}
    assert len(dict(seen)) == len(seen) > 250


def test_the_check_gives_the_best_constant_action():
    report = check_env("Blackjack-v1")
    assert report["problems"] == []
    assert report["baselines"]["constant"]["message"] == "0"
    assert report["baselines"]["constant"]["success"] > report["baselines"]["random"]["success"] > 0
    assert check_env("CartPole-v1", tasks=4)["baselines"]["random"]["success"] is None


def test_continuous_actions_are_refused():
    with pytest.raises(UserError, match=r"needs text or Discrete actions, and has Box"):
        open_env_spec(EnvConfig(name="Pendulum-v1"))


WALK = r"""
import gymnasium
class Walk(gymnasium.Env):
    "Reach 1.\n\n-1: go left\n0: wait\n1: go right"
    action_space = observation_space = gymnasium.spaces.Discrete(3, start=-1)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, -1.0, action == 1, False, {"is_success": action == 1}
"""


def test_a_users_own_environment_has_its_descriptions_and_verdicts_found(tmp_path):
    (tmp_path / "e.py").write_text(WALK)
    assert play(f"{tmp_path}/e.py:Walk", ["-1", "wait", "right"]).success
    assert play(f"{tmp_path}/e.py:Walk", ["?"], 1).verdict is False


@pytest.mark.parametrize(("cost", "default"), [(0, -2), (1, -2), (5, -10), (300, -600)])
def test_stalling_costs_more_than_an_ordinary_step_by_default(tmp_path, cost, default):
    (tmp_path / "e.py").write_text(WALK.replace("-1.0", f"-{cost} - 9000 * (action == 1)"))
    env = open_env_spec(EnvConfig(name=f"{tmp_path}/e.py:Walk")).make()
    env.reset(seed=0)
    assert (env.step("?")[1], env.step("wait")[1]) == (default, -cost)


@pytest.mark.parametrize("name", TOY_TEXT)
def test_a_rare_penalty_does_not_raise_the_cost_of_an_invalid_action(name):
    env = open_env_spec(EnvConfig(name=name)).make()
    env.reset(seed=0)
    assert env.step("?")[1] == -2
