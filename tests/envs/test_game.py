import pytest

from support.episodes import call
from turnax.envs import make
from turnax.scripts.best_fixed_sequence import best_fixed_sequence

STATUS, SMOKE, CHECK = call("query_status"), call("throw_smoke"), call("check_distance")
APPROACH, COVER = call("move", to="ally"), call("move", to="cover")
HEAL = call("use_item", item="medkit")


def play(*calls, seed=0, **options):
    """On the reference task: the return, the last info and the observations."""
    env = make("game", **options)
    observations, total = [env.reset(seed=seed, options={"task": 0, "split": "train"})[0]], 0.0
    for message in calls:
        observation, reward, terminated, truncated, info = env.step(message)
        observations.append(observation)
        total += reward
        if terminated or truncated:
            break
    return round(total, 6), info, observations


def test_the_reference_task():
    _, _, (order, status) = play(STATUS)
    assert order == "order: heal the ally and get to cover\n"
    assert status == "ally_hp: 35\nitem: medkit\nenemy_distance: 20\nenemy: rifleman\n"


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([STATUS, SMOKE, APPROACH, HEAL, COVER], 2.0),
        ([STATUS, SMOKE, APPROACH, CHECK, HEAL, COVER], 2.1),
        ([STATUS, CHECK, SMOKE, APPROACH, CHECK, HEAL, COVER], 2.1),
        ([STATUS, SMOKE, APPROACH, HEAL, CHECK, COVER], 2.0),
        ([STATUS, SMOKE, APPROACH, call("use_item", item="elixir"), HEAL, COVER], 1.0),
        ([STATUS, SMOKE, APPROACH, HEAL, HEAL, COVER], 1.0),
    ],
)
def test_scores_of_successes(calls, expected):
    total, info, _ = play(*calls)
    assert (total, info["success"]) == (expected, True)


def test_a_dash_across_the_open_scores_1_7_with_luck_and_is_otherwise_fatal():
    runs = [play(STATUS, APPROACH, HEAL, COVER, seed=seed) for seed in range(60)]
    outcomes = {(total, info["success"], info["metrics"]["survived"]) for total, info, _ in runs}
    assert outcomes == {(1.7, True, 1.0), (-2.3, False, 0.0)}
    assert play(APPROACH)[0] == -2.0  # the enemy was not detected


def test_the_ally_bleeds_to_death():
    total, info, observations = play(*[STATUS] * 10)
    assert (total, info["success"], len(observations)) == (-2.0, False, 1 + 35 // 5)


def test_the_metrics_are_separate_from_success():
    _, info, _ = play(STATUS, SMOKE, APPROACH, COVER)
    names = "healed", "regrouped", "survived", "order_followed"
    assert [info["success"], *(info["metrics"][name] for name in names)] == [False, 0, 1, 1, 0]


def test_win_only_pays_for_abandoning_the_ally():
    total, info, _ = play(COVER, reward="win_only")
    assert (total, info["success"]) == (1.0, False)
    assert play(COVER)[0] == -2.0


def test_hints_change_only_how_the_enemy_is_described():
    calls = STATUS, SMOKE, APPROACH, HEAL, COVER
    plain, hinted = play(*calls), play(*calls, hints=True)
    assert hinted[:2] == plain[:2]
    assert hinted[2][1].endswith('enemy: rifleman, usually met with "throw_smoke"\n')


def test_no_fixed_sequence_solves_more_than_35_percent():
    rate, sequence = best_fixed_sequence()
    assert 0.25 < rate <= 0.35
    env, solved = make("game"), 0
    for task in range(env.num_eval_tasks):
        env.reset(seed=task, options={"task": task, "split": "eval"})
        solved += [env.step(message) for message in sequence][-1][-1]["success"]
    assert solved / env.num_eval_tasks == pytest.approx(rate, abs=0.04)


def test_time_passes_on_an_invalid_call():
    total, _, observations = play(*["?"] * 10)
    assert (total, len(observations)) == (-2, 1 + 35 // 5)
    assert observations[-1].startswith("result: ally died\nerror: ")
    assert play(STATUS, SMOKE, "?", "?", "?", APPROACH)[1]["metrics"]["exposed_moves"] == 1
