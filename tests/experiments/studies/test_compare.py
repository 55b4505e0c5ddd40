import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from scipy import stats

from turnax.experiments import UserError, compare, load_config
from turnax.experiments.core import statistics
from turnax.experiments.runs import style
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.style import looks
from turnax.experiments.studies.comparison import figures, tables
from turnax.experiments.studies.comparison.finding import find_runs
from turnax.experiments.studies.comparison.grouping import group
from turnax.experiments.studies.comparison.methods import Method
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


def test_with_ties_the_p_value_is_that_of_every_permutation():
    rng = np.random.default_rng(0)
    for sizes in [(3, 6), (5, 5), (6, 2)] * 3:
        a, b = (rng.integers(3, size=n) for n in sizes)
        ranks = stats.rankdata([*a, *b]) - (sum(sizes) + 1) / 2
        sums = np.abs([sum(x) for x in itertools.combinations(ranks, len(a))])
        assert statistics.p_value(a, b) == pytest.approx(np.mean(sums >= sums[0]))


def test_runs_that_either_work_or_collapse_give_a_false_winner_at_most_once_in_twenty():
    for n in (5, 10, 12, 20):
        outcomes = [np.arange(n) < working for working in range(n + 1)]
        p = np.array([[statistics.p_value(a, b) for a in outcomes] for b in outcomes])
        for chance in (0.2, 0.5):
            weights = stats.binom.pmf(range(n + 1), n, chance)
            assert weights @ (p < 0.05) @ weights <= 0.05


@pytest.mark.parametrize("methods", [2, 4, 9])
@pytest.mark.slow
def test_equal_methods_seldom_have_a_winner_however_many_they_are(methods):
    found = measure_coverage.false_winners(measure_coverage.RUNS["60% ± 10"], 8, methods, 600)
    assert 0.01 < found < 0.05 + 2 * (0.05 * 0.95 / 600) ** 0.5


@pytest.mark.parametrize(("difference", "tests"), [(0.08, 1), (0.15, 6)])
def test_the_seeds_needed_find_the_difference_four_times_in_five(difference, tests):
    rng, spread = np.random.default_rng(0), np.array([-0.1, 0, 0.1])
    seeds = statistics.seeds_needed(difference, spread, spread, tests)
    sweeps = rng.normal(0, 0.1, (300, 2, seeds))
    found = [statistics.p_value(a + difference, b) < 0.05 / tests for a, b in sweeps]
    assert 0.75 < np.mean(found) < 0.95


def test_a_warning_is_in_each_caption_and_table_and_a_panel_fits_a_column(tmp_path, monkeypatch):
    write_method(tmp_path / "runs/a", [0.4, 0.5, 0.6])
    write_method(tmp_path / "runs/b", [0.5, 0.6, 0.7], "algo=grpo_passk", per_step=300)
    saved = {}
    monkeypatch.setattr(style, "_save", lambda figure, stem: saved.update({stem.name: figure}))
    (result,) = compare(tmp_path / "runs", tmp_path / "out", difference=0.1)
    assert (
        "10 points between any two methods, four times in five, would take about 20"
        in result["text"]
    )
    assert {"curves_steps", "curves_rollouts", "curves_tokens", "curves_seconds"} < saved.keys()
    assert not any(figure.get_suptitle() for figure in saved.values())
    texts = [(tmp_path / f"out/{name}.txt").read_text() for name in ("curves", "final")]
    texts += [(tmp_path / f"out/{name}.tex").read_text() for name in ("summary", "pairs")]
    for warning in ("Too few seeds", "The budgets differ", "were not tuned"):
        assert all(warning in text for text in texts)
    assert {name for name, own in saved.items() if own.get_figwidth() > style.COLUMN} == {"curves"}
    ends = [saved[f"curves_{x}"].axes[0].lines[1].get_xdata()[-1] for x in ("rollouts", "seconds")]
    assert ends == [1200, 8]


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
        tables.pairs(own, "eval/success", 0.05).data() for own in (methods[1:], methods)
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
    for name in ("curves", "final", "leads", "improvement", "pass_at_k"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"Type3" not in (out / f"{name}.pdf").read_bytes()
    grpo, *_ = csv.DictReader((out / "summary.csv").read_text().splitlines())
    found = [float(grpo[key]) for key in ("seeds", "final_iqm", "curve_iqm", "tokens", "seconds")]
    assert found == pytest.approx([5, 0.6, 0.3, 2800, 8])
    pairs = list(csv.DictReader((out / "pairs.csv").read_text().splitlines()))
    assert [row["higher"] for row in pairs] == ["cannot tell", "cannot tell", "cispo"]
    assert float(pairs[0]["chance_x_higher"]) == pytest.approx(0.2)
    assert r"grpo\_passk & 5 & 28.3\%" in (out / "summary.tex").read_text()

    runs, curves, by_run = (
        [row for row in csv.DictReader(path.read_text().splitlines()) if row["method"] == "grpo"]
        for path in (out / f"{name}.csv" for name in ("runs", "curves", "curves_by_run"))
    )
    assert [(int(row["seed"]), float(row["value"])) for row in runs] == [
        *enumerate([0, 0.5, 0.6, 0.7, 1])
    ]
    assert [float(row["iqm"]) for row in curves] == pytest.approx([0, 0.15, 0.3, 0.45, 0.6])
    assert [*by_run[-2].values()] == ["grpo", "4", "3", "300", "2100", "6.0", "0.75"]


def test_leads_pair_runs_by_their_seeds_and_not_by_their_order(tmp_path):
    write_method(tmp_path / "a", [0.1, 0.5, 0.7])
    write_method(tmp_path / "b", [0.2, 0.6, 0.8], "algo=rloo")
    first, second = group(find_runs([tmp_path])[0])
    panel = figures.leads([first, Method("reversed", second.runs[::-1])], "eval/success")
    dots = [line for line in style.figure([panel]).axes[0].lines if line.get_marker() == "."]
    np.testing.assert_allclose([line.get_xdata() for line in dots], [[0] * 3, [10] * 3])


def test_a_plug_in_has_its_own_colour_a_lead_in_the_table_and_every_other_key_named(tmp_path):
    (tmp_path / "parts.py").write_text("def mine(rewards):\n    return rewards\n")
    others = "kl_coef=0.3", "entropy_coef=0.1", "epochs=2", "value_coef=1", "importance_cap=3"
    others += "top_tokens=2", "value_clip=1"
    write_method(tmp_path / "runs/a", [0.1, 0.5, 0.9])
    mine = f"algo.advantage={tmp_path}/parts.py:mine", *(f"rl.{key}" for key in others)
    write_method(tmp_path / "runs/b", [0.2, 0.6, 1.0], *mine)
    methods = group(find_runs([tmp_path / "runs"])[0])
    assert len({look["color"] for look in looks([*(m.kind for m in methods), "rloo"])}) == 3
    (result,) = compare(tmp_path / "runs", tmp_path / "out")
    assert result["leads"][0]["lead"] == pytest.approx(0.1)
    assert all(key.partition("=")[0] in result["text"] for key in others)


def test_a_results_file_stands_in_for_its_runs(tmp_path):
    write_method(tmp_path / "old/a", [0.0, 0.5, 0.6, 0.7, 1.0])
    write_method(tmp_path / "old/b", [0.8, 0.85, 0.9, 0.95, 0.99], "algo=cispo", per_step=300)
    write_method(tmp_path / "new", [0.1, 0.2, 0.3, 0.35, 0.4], "algo=rloo")
    compare(tmp_path / "old", tmp_path / "first")
    (whole,) = compare([tmp_path / "old", tmp_path / "new"], tmp_path / "whole")
    shutil.rmtree(tmp_path / "old")
    (mixed,) = compare([tmp_path / "first/results.json", tmp_path / "new"], tmp_path / "mixed")
    warning = "- Some runs come from a results file, so their seconds may be another machine's.\n"
    assert warning in mixed["text"]
    assert mixed["text"].replace(warning, "") == whole["text"]
    for name in ("curves_by_run.csv", "pass_at_k.csv"):
        assert (tmp_path / "mixed" / name).read_text() == (tmp_path / "whole" / name).read_text()

    file = tmp_path / "first/results.json"
    file.write_text(file.read_text().replace('"stage":"rl"', '"stage":"other"'))
    with pytest.raises(UserError, match="no row for its last step"):
        compare(file, tmp_path / "damaged")


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "methods": [{"label": "a"}]}'])
def test_a_file_that_holds_no_results_is_named(tmp_path, text):
    (file := tmp_path / "results.json").write_text(text)
    with pytest.raises(UserError, match=r"results\.json"):
        compare(file, tmp_path / "out")


def test_the_printed_columns_can_be_chosen_and_each_seed_drawn(tmp_path, monkeypatch):
    write_method(tmp_path / "runs", [0.4, 0.5, 0.6])
    saved = {}
    monkeypatch.setattr(style, "_save", lambda figure, stem: saved.update({stem.name: figure}))
    compare(
        tmp_path / "runs", out := tmp_path / "out", columns=["method", "tokens"], each_seed=True
    )
    assert r"grpo & 2,800 \\" in (out / "summary.tex").read_text()
    (lines,) = saved["curves_steps"].axes[0].collections
    assert [line[-1, 1] for line in lines.get_segments()] == [0.4, 0.5, 0.6]
    with pytest.raises(UserError, match="Did you mean 'tokens'"):
        compare(tmp_path / "runs", out, columns=["token"])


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
    methods.sort(key=lambda method: method.label)
    keys = "algo.name", "rl.learning_rate"
    image = style.figure([figures.heat_map(methods, "eval/success", keys)])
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


def test_a_method_can_be_renamed_or_left_out_and_a_copy_is_pointed_out(tmp_path):
    sweep = tmp_path / "sweep"
    for arm, algo in [("a", "grpo"), ("old", "rloo"), ("new", "rloo")]:
        write_method(sweep / "runs" / arm, np.arange(5) / 20 + (arm != "a") / 2, f"algo={algo}")
    points = {f"{arm}/{i}": {"arm": arm} for arm in ("a", "old", "new") for i in range(5)}
    (sweep / "sweep.json").write_text(json.dumps({"format_version": 1, "points": points}))
    assert "differ in name alone: old; new." in compare(sweep, tmp_path / "all")[0]["text"]
    options = "--omit", "old", "--rename", "a", "GRPO", "--difference", "0.1"
    assert main(["compare", str(sweep), *options, "--out", str(tmp_path / "out")]) == 0
    (pair,) = csv.DictReader((tmp_path / "out/pairs.csv").read_text().splitlines())
    assert (pair["x"], pair["y"], float(pair["p_corrected"])) == (
        "GRPO",
        "new",
        pytest.approx(2 / 252),
    )
    assert "for a difference of 10 points" in (tmp_path / "out/pairs.tex").read_text()
    assert "eval/success" in (tmp_path / "out/summary.tex").read_text()
    methods = group(find_runs([sweep])[0])
    pairs = tables.pairs(methods, "eval/success", 0.1)
    drawn = style.figure([figures.improvements(methods, "eval/success", pairs)])
    assert [text.get_text() for text in drawn.axes[0].texts][2:4] == ["1.00*", "0.50"]


def test_a_real_run(quick_run, tmp_path):
    (result,) = compare(quick_run, tmp_path)
    assert (result["summary"][0]["rollouts"], (tmp_path / "pass_at_k.png").exists()) == (192, True)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("nothing", {}, "not a run or a sweep"),
        ("cut", {}, "no run has finished"),
        ("runs", {"metric": "eval/sucess"}, "Did you mean 'eval/success'"),
        ("runs", {"omit": ["rlo"]}, "Did you mean 'rloo'"),
        ("runs", {"omit": ["grpo", "rloo"]}, "every method"),
        ("runs", {"rename": {"rloo": "grpo"}}, "the same label"),
        ("runs", {"difference": 5}, "write 0.05"),
        ("runs", {"difference": 0}, "must be above 0"),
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
