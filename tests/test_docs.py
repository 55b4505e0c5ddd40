import re
import runpy
import shlex
from pathlib import Path

import pytest

from support.episodes import demonstrate
from support.runs import QUICK, TOY, quick_config, reproducible
from turnax.experiments import check_env, load_config, train
from turnax.experiments.config.schema import Config
from turnax.experiments.config.validation import all_keys
from turnax.scripts import write_docs
from turnax.scripts.cli import main

ROOT = write_docs.ROOT
PAGES = {path: path.read_text("utf-8") for path in write_docs.pages()}


def test_every_config_key_is_documented():
    reference = PAGES[ROOT / "docs/reference/config.md"]
    keys = {key.rpartition(".")[2] for key in all_keys(Config)}
    words = re.findall(r"^\| `(\w+)` \|", reference, re.MULTILINE)
    sections = re.findall(r"^## `(\w+)", reference, re.MULTILINE)
    assert keys == {*words, *sections} - {"STAGE"}


def test_the_generated_parts_are_up_to_date():
    assert [page for page, text in PAGES.items() if write_docs.rewritten(page) != text] == []


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_hold_and_every_page_and_image_is_reached():
    changelog = ROOT / "CHANGELOG.md"
    links = {
        ((page.parent / path).resolve() if path else page, anchor)
        for page, text in (PAGES | {changelog: changelog.read_text("utf-8")}).items()
        for path, anchor in re.findall(r'(?:\]\(|<img src=")(?!https:)([^)#"]*)#?([^)"]*)', text)
    }
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, x) for path, x in links if x and x not in anchors(path)] == []
    images = [*ROOT.glob("docs/**/*.png"), *ROOT.glob("scripts/**/*.png")]
    assert {*PAGES, *images} - {path for path, _ in links} <= {ROOT / "README.md"}


@pytest.fixture
def examples(tmp_path, monkeypatch):
    for text in PAGES.values():
        for name, content in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
            (tmp_path / name).write_text(content)
    recording = re.search(r"```jsonl\n(.*?)```", PAGES[ROOT / "docs/kit.md"], re.DOTALL)[1]
    (tmp_path / "calls.jsonl").write_text(recording)
    monkeypatch.chdir(tmp_path)


def test_the_kits_example_passes_its_check_and_trains(examples):
    report = check_env("refunds.yaml", calls="calls.jsonl")
    assert (report["tasks"], report["problems"]) == (20, [])
    assert report["baselines"]["expert"] == {"tasks": 4, "success": 1, "reward": pytest.approx(1)}
    short = "policy=tiny", "sft.steps=0", *TOY
    last = train(load_config("refunds.yaml", short), "run", progress=False)[-1]
    assert last["rollout/reward/mean"] == pytest.approx(-0.4)  # the minimum, even when cut off
    assert last["eval/success"] == 0


def test_the_example_of_a_users_reward_runs():
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGES[ROOT / "docs/rewards.md"], re.DOTALL)[1], example)
    played = demonstrate(example["env"], "expert", task=0)
    assert played.total == pytest.approx(1 - 0.02 * (len(played.messages) - 1))


def test_the_examples_of_a_users_environment_and_advantage_train(examples):
    overrides = "policy=tiny", "steps=1", "algo.advantage=parts.py:above_median", "algo.scale=0.5"
    rows = train(load_config("guess.yaml", overrides), "run", progress=False)
    assert 2 < rows[-1]["rollout/turns/mean"] <= 3
    assert "rollout/metrics/digits" in rows[-1]


@pytest.mark.slow
def test_the_tutorials_commands_run_at_a_small_size(examples, capsys):
    blocks = re.findall(r"```bash\n(.*?)```", PAGES[ROOT / "docs/tutorial.md"], re.DOTALL)
    demo = re.search(r"\ndemo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text())[1]
    lines = "".join(blocks).replace("make demo", demo).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if not line.startswith("source ")]
    fewer = "seeds: 2\ntune_seeds: 2\ntune_budget: 3"
    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("seeds: 5", fewer))
    for command in commands:
        small = {"train": ["steps=2"], "sweep": ["steps=2", "sft.steps=2", "--workers", "0"]}
        small = QUICK if command == ["train", "game"] else small.get(command[0], [])
        assert main([*command, *small]) == 0, command
    assert "| weighted REINFORCE | 2 |" in capsys.readouterr().out
    assert all(map(Path.exists, map(Path, ["runs/game/report.html", "runs/plots/curves.png"])))


def test_the_worked_plug_ins_are_short_and_train_and_one_is_gigpo(examples, quick_run):
    def run(name, *overrides):
        start = f"policy={quick_run}", "sft.steps=0", "steps=2", "eval.pass_k=0"
        return train(quick_config(*start, *overrides), name, progress=False)

    for name in ("gigpo.py", "entropy_advantage.py", "level_replay.py"):
        assert len(Path(name).read_text().splitlines()) < 30
    theirs, ours = run("theirs", "algo=gigpo.py:gigpo"), run("ours", "algo=gigpo")
    assert len(theirs) == 3
    for a, b in zip(reproducible("theirs"), reproducible("ours"), strict=True):
        close = {k: pytest.approx(x, rel=1e-3, abs=1e-5) for k, x in b.items() if type(x) is float}
        assert a == b | close
    parts = "algo.loss=entropy_advantage.py:loss", "algo.selector=level_replay.py:select"
    last = run("both", *parts)[-1]
    assert last["loss/bonus"] > 0 < last["selector/staleness"]
    assert ours[-1]["train/grad_norm"] > 0


def test_the_example_of_a_users_optimiser_and_schedule_trains(examples, quick_run):
    own = "rl.optimizer=optimizers.py:sign_descent", "rl.schedule=optimizers.py:late_decay"
    start = f"policy={quick_run}", "sft.steps=0", "rl.learning_rate=0.001", "eval.pass_k=0"
    rows = train(quick_config(*start, *own), "run", progress=False)
    assert [row["train/learning_rate"] for row in rows[-2:]] == pytest.approx([1e-3, 1e-3 * 5 / 6])


def test_the_librarys_example_runs(examples):
    runpy.run_path("my_loop.py")
    assert Path("my-model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_examples_of_a_dataset_and_a_public_game_train(examples):
    rows = re.search(r"```jsonl\n(.*?)```", PAGES[ROOT / "docs/datasets.md"], re.DOTALL)[1]
    Path("sums.jsonl").write_text(rows)
    short = "policy=tiny", "steps=1", "env.tools=arithmetic.py:add", "rollout.turn_tokens=4"
    last = train(load_config("sums.yaml", short), "sums", progress=False)[-1]
    parts = [last[f"rollout/metrics/reward/{name}"] for name in ("accuracy", "brevity")]
    assert last["rollout/reward/mean"] == pytest.approx(parts[0] + 0.1 * parts[1])
    short = "steps=1", "sft.steps=40", "sft.episodes=64", "eval.tasks=16"
    last = train(load_config("numbers.yaml", short), "game", progress=False)[-1]
    assert last["rollout/metrics/valid_calls"] > 0.3


def test_the_readme_shows_the_step_and_a_loss_as_they_are():
    step, loss = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL)
    assert step in (ROOT / "algos/step.py").read_text()
    assert loss in (ROOT / "algos/losses.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["walk.yaml", ROOT / "scripts/examples/sokoban.yaml"])
def test_the_examples_of_environments_in_jax_train_in_compiled_steps(examples, config):
    rows = train(load_config(config, ["steps=2", "compile=steps"]), "run", progress=False)
    assert rows[-1]["rollout/metrics/valid_calls"] > 0.9
    assert 0 < rows[-1]["eval/success"] < 0.6
