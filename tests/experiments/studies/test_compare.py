import csv
import json

import numpy as np
import pytest
from scipy import stats

from turnax.experiments import UserError, compare, load_config
from turnax.experiments.core import statistics
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.style import looks
from turnax.experiments.studies.comparison import figures, tables
from turnax.experiments.studies.comparison.methods import find_runs, group
from turnax.scripts import measure_coverage
from turnax.scripts.cli import main


def write_run(path, final, *overrides, seed=0, per_step=100, stop=None):
    """Its success rises in a line to `final`."""
    config = load_config("game", ["steps=4", "sft.steps=0", f"seed={seed}", *overrides])
    path.mkdir(parents=True)
    RunFolder(path).describe(config, {"format_version": 1}, None)
    rows = [{"stage": "rl", "step": step, "eval/success": final * step / 4} for step in range(5)]
    for step, row in enumerate(rows[1:], 1):
        row |= {"rollout/episodes": per_step * step, "rollout/sampled_tokens": 7 * per_step * step}
        row |= {"time/step": 50.0 if step == 1 else 2.0}
    rows[-1] |= {"eval/pass@1": final, "eval/pass@2": final**0.5}
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:stop]))


def write_method(folder, finals, *overrides, **options):
    for seed, final in enumerate(finals):
        write_run(folder / str(seed), final, *overrides, seed=seed, **options)


def test_the_statistics_match_their_definitions():
    a, b = np.array([0.0, 0.5, 0.6, 0.7, 0.9, 0.8, 0.65, 1.0]), np.array([0.5, 0.1, 0.85])
    assert statistics.iqm(a) == pytest.approx(np.mean([0.6, 0.65, 0.7, 0.8]))
    naive = np.mean([(x > y) + (x == y) / 2 for x in a for y in b])
    assert statistics.improvement(a, b).value == pytest.approx(naive)
    with np.errstate(all="ignore"):  # Yuen's test against a constant is Tukey and McLaughlin's
        expected = stats.ttest_ind(a[1:], np.zeros(8), equal_var=False, trim=0.25)
    _, *bounds = statistics.iqm_interval(a[1:], are_shares=False)
    np.testing.assert_allclose(bounds, expected.confidence_interval())
    assert statistics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert statistics.p_value(a[3:], a[3:] - 1) == pytest.approx(2 / 252)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_intervals_over_seeds_cover_the_truth(seeds):
    *usual, collapsing = measure_coverage.RUNS.values()
    assert min(measure_coverage.iqm_coverage(draw, seeds, 1000) for draw in usual) > 0.93
    assert measure_coverage.iqm_coverage(collapsing, seeds, 1000) > 0.8
    assert min(measure_coverage.improvement_coverage(draw, seeds, 300) for draw in usual) > 0.9


def test_ties_have_width_and_a_label_stays_text(tmp_path):
    write_method(tmp_path / "runs/a", [1.0, 1.0])
    write_method(tmp_path / "runs/b", [0.5, 0.5], "algo=rloo")
    (tmp_path / "runs").rename((sweep := tmp_path / "sweep").mkdir() or sweep / "runs")
    points = {f"{a}/{i}": {"arm": arm} for a, arm in [("a", "=1+1"), ("b", "@b")] for i in (0, 1)}
    (sweep / "sweep.json").write_text(json.dumps({"format_version": 1, "points": points}))
    (result,) = compare(sweep, tmp_path / "out")
    assert all(row["final_iqm_high"] - row["final_iqm_low"] > 0.2 for row in result["summary"])
    assert result["pairs"][0]["chance_x_higher_low"] < 0.5 < result["pairs"][0]["chance_x_higher"]
    for name in ("summary", "pairs"):
        assert (tmp_path / f"out/{name}.csv").read_text().splitlines()[1].startswith("'=1+1,")


def test_many_pairs_are_corrected_for_their_number(tmp_path):
    for i, algo in enumerate(["grpo", "rloo", "cispo"]):
        write_method(tmp_path / algo, np.array([0, 1, 2, 3, 5.5]) / 20 + i / 5, f"algo={algo}")
    methods = group(find_runs([tmp_path])[0])
    alone, among_three = (
        tables.pairs(own, "eval/success").data() for own in (methods[1:], methods)
    )
    assert (alone[0]["p_value"], alone[0]["higher"]) == (pytest.approx(8 / 252), "rloo")
    assert (among_three[-1]["p_value"], among_three[-1]["higher"]) == (
        alone[0]["p_value"],
        "cannot tell",
    )


def test_every_file_and_the_figures_behind_them(tmp_path, capsys):
    write_method(tmp_path / "runs/a", [0.0, 0.5, 0.6, 0.7, 1.0])
    write_method(tmp_path / "runs/b", [0.8, 0.85, 0.9, 0.95, 0.99], "algo=cispo", per_step=300)
    write_method(tmp_path / "runs/c", [0.1, 0.2, 0.3, 0.35, 0.4], "algo=grpo_passk")
    write_run(tmp_path / "runs/cut", 1.0, seed=9, stop=3)
    out = tmp_path / "out"
    assert (
        main(
            [
                "compare",
                str(tmp_path / "runs"),
                str(tmp_path / "runs/a"),
                "--out",
                str(out),
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert "cispo had 1,200 rollouts, and grpo 400" in printed
    assert "unfinished: cut" in printed
    assert "Too few" not in printed
    for name in ("curves", "final", "improvement", "pass_at_k"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"Type3" not in (out / f"{name}.pdf").read_bytes()
    grpo, *_ = csv.DictReader((out / "summary.csv").read_text().splitlines())
    found = [float(grpo[key]) for key in ("seeds", "final_iqm", "curve_iqm", "tokens", "seconds")]
    assert found == pytest.approx([5, 0.6, 0.3, 2800, 8])
    pairs = list(csv.DictReader((out / "pairs.csv").read_text().splitlines()))
    assert [row["higher"] for row in pairs] == ["cannot tell", "cannot tell", "cispo"]
    assert float(pairs[0]["chance_x_higher"]) == pytest.approx(0.2)
    assert r"grpo\_passk & 5 & 28.3\%" in (out / "summary.tex").read_text()

    panels = figures.learning_curves(group(find_runs([tmp_path / "runs"])[0]), "eval/success").axes
    assert [axes.lines[1].get_xdata()[-1] for axes in panels] == [4, 1200, 8400, 8]
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in panels)


def test_two_keys_give_a_heat_map_and_one_seed_is_too_few(tmp_path):
    for i, (algo, rate) in enumerate([("grpo", 1e-3), ("grpo", 1e-4), ("cispo", 1e-4)]):
        write_run(tmp_path / f"runs/{i}", i / 10, f"algo={algo}", f"rl.learning_rate={rate}")
    write_run(
        tmp_path / "runs/again", 0.2, "algo=cispo", "rl.learning_rate=1e-4", "checkpoint_every=2"
    )
    write_run(tmp_path / "runs/other", 0.9, "env=sop")
    game, sop = compare(tmp_path / "runs", tmp_path / "out")
    assert (game["folder"], len(sop["summary"])) == (str(tmp_path / "out/game"), 1)
    assert game["summary"][0]["method"] == "grpo, rl.learning_rate=0.001"
    assert {row["higher"] for row in game["pairs"]} == {"too few seeds to tell"}
    assert (game["summary"][2]["seeds"], game["summary"][2]["final_iqm_low"]) == (1, None)
    assert (tmp_path / "out/game/heatmap.pdf").exists()
    methods = group(find_runs(tmp_path.glob("runs/?"))[0])
    image = figures.heat_map(
        sorted(methods, key=lambda m: m.label), "eval/success", ["algo.name", "rl.learning_rate"]
    )
    np.testing.assert_allclose(
        image.axes[0].images[0].get_array().filled(-1), [[0.2, -1], [0.1, 0]]
    )


def test_an_algorithm_keeps_its_colour_and_no_two_methods_look_alike():
    first, second = looks(["grpo", "cispo", "cispo"]), looks(["cispo", "dmpo", "grpo"])
    assert (first[0]["color"], first[1]["color"]) == (second[2]["color"], second[0]["color"])
    for own in (first, looks(["grpo"] * 20)):
        assert len({(look["color"], look["linestyle"]) for look in own}) == len(own)


def test_own_warm_starts_are_one_method_and_a_setting_that_no_label_shows_is_named(tmp_path):
    for seed in range(2):
        write_run(tmp_path / f"warm/{seed}", 0.1, seed=seed)
        start = f"policy={tmp_path}/warm/{seed}"
        write_run(tmp_path / f"runs/a{seed}", 0.5, start, "algo.eps_high=0.3", seed=seed)
        write_run(tmp_path / f"runs/b{seed}", 0.6, start, "algo=rloo", seed=seed)
    (result,) = compare(tmp_path / "runs", tmp_path / "out")
    assert [(row["method"], row["seeds"]) for row in result["summary"]] == [
        ("grpo", 2),
        ("rloo", 2),
    ]
    assert "algo.eps_high (0.2 or 0.3)" in result["text"]
    compare(tmp_path / "warm", tmp_path / "out")
    assert not list(tmp_path.glob("out/pairs.*"))


def test_a_real_run(quick_run, tmp_path):
    (result,) = compare(quick_run, tmp_path)
    assert (result["summary"][0]["rollouts"], (tmp_path / "pass_at_k.png").exists()) == (192, True)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("nothing", {}, "not a run or a sweep"),
        ("cut", {}, "no run has finished"),
        ("runs", {"metric": "eval/sucess"}, "Did you mean 'eval/success'"),
        ("runs", {"heatmap": ["algo", "rl.task"]}, "Did you mean 'rl.tasks'"),
        ("runs", {"heatmap": ["steps", "rl.tasks"]}, "tell all the methods apart"),
    ],
)
def test_mistakes(tmp_path, folder, options, message):
    write_run(tmp_path / "runs/a", 0.5)
    write_run(tmp_path / "runs/b", 0.5, "algo=rloo")
    write_run(tmp_path / "cut", 0.5, stop=0)
    with pytest.raises(UserError, match=message):
        compare(tmp_path / folder, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
