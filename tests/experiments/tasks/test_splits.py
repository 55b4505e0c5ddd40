"""Held out means never trained on: in every kind of pool, in every stage, and after a resume."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from support.runs import TOY, TOYS
from turnax.experiments import (
    UserError,
    check_env,
    evaluate,
    load_config,
    open_environment,
    read_metrics,
    train,
)
from turnax.experiments.config.loading import to_dict
from turnax.experiments.core.plugins import load_plugin
from turnax.experiments.core.seeding import fair_sample
from turnax.experiments.data.conversations import Conversation
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.history import History
from turnax.experiments.tasks.identity import row_marks
from turnax.experiments.tasks.sources import open_source
from turnax.experiments.tasks.splits import Needs, Pool, choose_split

POOLS = TOYS.with_name("pools.py")
SMALL = [*TOY, "policy.merges=0", "monitor.tasks=0"]


@pytest.fixture
def pools():
    names = load_plugin(f"{POOLS}:map_of").__globals__
    for kept in (*names["PLAYED"].values(), names["RESETS"]):
        kept.clear()
    return names


def maps_config(*overrides, **options):
    env = {"name": f"{POOLS}:Maps", **options}
    return load_config({"env": env, "policy": "tiny", "algo": "grpo"}, overrides)


def maps_of(spec, side):
    with spec.make() as env:
        return [
            (spec.reset(env, Start(side, i, i)), env.unwrapped.map)[1]
            for i in range(spec.num_tasks(side))
        ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def dataset_config(path, *overrides, **options):
    env = {"name": str(path), "reward": f"{POOLS}:right", "success": f"{POOLS}:right", **options}
    return load_config({"env": env, "policy": "tiny", "algo": "grpo"}, [*SMALL, *overrides])


def prompts_of(spec, side):
    return [tuple(m["content"] for m in row.messages) for row in spec.dataset.tasks[side]]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_pool_no_held_out_key_can_be_trained_on(seed):
    rng = np.random.default_rng(seed)
    distinct, sizes = int(10 ** rng.uniform(0.4, 4)), rng.integers(1, 1500, 2)
    sides = zip(["train", "eval"], sizes, strict=True)
    keys = {side: rng.zipf(1.2, size) % distinct for side, size in sides}
    pool = Pool(
        ids={side: np.arange(len(own)) for side, own in keys.items()},
        keys=lambda side, ids: keys[side][ids].tolist(),
        marks=lambda side, ids: [set() for _ in ids],
        is_cheap=seed % 2 == 0,
        may_move=seed % 4 < 2,
    )
    split = choose_split(pool, Needs(evaluated=64))
    trained = set(keys["train"][split.ids["train"]].tolist()) - split.avoided
    # A later evaluation of the trained policy may ask for more tasks, or for fewer.
    history = split.history.joined(History(tasks=frozenset(trained)))
    for later in (split, *(choose_split(pool, Needs(n, history)) for n in (8, 64, 900))):
        held = keys["eval"][later.ids["eval"]].tolist()
        assert len(held) == len(set(held)) > 0 or later.held_out == "fresh seeds"
        assert trained.isdisjoint(held) or later.held_out != "held-out tasks"
    resumed = choose_split(pool, Needs(64, history))
    assert all(np.array_equal(resumed.ids[side], split.ids[side]) for side in keys)
    # One that kept no record may have been trained on all of them.
    old = choose_split(pool, Needs(64, History(has_all_tasks=False)))
    assert len(old.ids["train"]) == sizes[0]
    is_apart = set(keys["train"].tolist()).isdisjoint(keys["eval"][old.ids["eval"]].tolist())
    assert is_apart or old.held_out != "held-out tasks"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"maps": 3000},
        {"maps": 3000, "eval_ids": 500},
        {"shown": "stamp"},
        {"shown": "id", "key": True},
        {"shown": "nothing", "key": True, "maps": 5},
    ],
    ids=str,
)
def test_many_ids_for_few_maps_are_split_by_the_map(options):
    spec = open_environment(maps_config(ids=4000, **options))
    trained, held = set(maps_of(spec, "train")), maps_of(spec, "eval")
    assert spec.held_out == "held-out tasks"
    assert trained.isdisjoint(held)
    assert len(held) == len(set(held)) >= min(options.get("maps", 50) // 5, 200)
    assert len(trained) > 2 * len(held)


@pytest.mark.parametrize("options", [{"shown": "nothing"}, {"shown": "seeded"}, {"maps": 3}])
def test_tasks_that_cannot_be_told_apart_are_not_called_held_out(options):
    assert open_environment(maps_config(**options)).held_out == "fresh seeds"


def test_a_large_pool_takes_few_resets_to_open(pools):
    spec = open_environment(maps_config("eval.tasks=32", ids=10**6, maps=10**9))
    assert (spec.num_tasks("train"), spec.num_tasks("eval")) == (800_000, 32)
    assert len(pools["RESETS"]) < 64


def test_no_stage_plays_a_held_out_map_and_the_others_are_counted(tmp_path, pools):
    more = "eval.tasks=32", "rl.tasks=16", "rl.group_size=2", "steps=3"
    rows = train(maps_config(*SMALL, *more), tmp_path, progress=False)
    assert pools["PLAYED"]["train"].isdisjoint(pools["PLAYED"]["eval"])
    assert rows[-1]["eval/tasks"] == len(pools["PLAYED"]["eval"]) >= 10
    assert 0 < np.mean([row["rollout/metrics/replaced_task"] for row in rows[1:]]) < 0.6
    wider = evaluate(tmp_path, ["checklist.areas=[]", "eval.tasks=500"])
    assert wider["evaluated_on"] == "held-out tasks"
    evaluate(tmp_path, ["checklist.areas=[]", "env.ids=30000", "eval.tasks=500"])  # other sides
    assert pools["PLAYED"]["train"].isdisjoint(pools["PLAYED"]["eval"])


def test_check_env_names_repeated_tasks():
    assert not [x for x in check_env(f"{POOLS}:InTurn", tasks=2)["problems"] if "leak" in x]
    problems = check_env(f"{POOLS}:Maps", tasks=2)["problems"]
    assert "leak: 256 of 256 held-out tasks are also training tasks" in problems


def test_recurring_prompts_are_a_leak_unless_they_hide_the_rest_of_the_task(tmp_path):
    tutorial = (Path(__file__).parents[3] / "docs/tutorial.md").read_text()
    keyed = re.search(r"```python\n(# doors.py.*?)```", tutorial, re.DOTALL)[1]
    hidden = re.sub(r'\{"task_key".*\}', "{}", keyed)
    three_mazes = hidden.replace('MAZES[options["task"]]', 'MAZES[options["task"] % 3 * 27]')
    reports = {}
    for name, source in {"keyed": keyed, "hidden": hidden, "three_mazes": three_mazes}.items():
        (tmp_path / f"{name}.py").write_text(source)
        reports[name] = check_env(f"{tmp_path}/{name}.py:Doors")
    assert reports["keyed"]["problems"] == reports["hidden"]["problems"] == []
    assert "task_key" in str(reports["hidden"]["notes"])
    assert "task_key" not in str(reports["keyed"]["notes"])
    assert reports["three_mazes"]["problems"][0].startswith("leak: 16 of 16 held-out tasks")


def test_kinds_of_task_that_come_in_turn_are_all_evaluated():
    for period in (2, 3, 4, 8, 16):
        counts = np.bincount(fair_sample(1024, 256) % period, minlength=period)
        assert np.abs(counts - 256 / period).max() < 3.5 * np.sqrt(256 / period)
    spec = open_environment(
        load_config({"env": f"{POOLS}:InTurn", "policy": "tiny", "algo": "grpo"})
    )
    assert np.mean(spec.task_ids["eval"] % 4 == 0) == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize("questions", [1, 2, 25])
def test_rows_that_differ_only_in_their_system_message_are_all_used(tmp_path, questions):
    def prompt(i):
        user = {"role": "user", "content": f"Is clause {i % questions} valid?"}
        return [{"role": "system", "content": f"Contract {i}"}, user]

    path = write_rows(tmp_path / "rows.jsonl", ({"prompt": prompt(i)} for i in range(500)))
    spec = open_environment(dataset_config(path))
    assert (spec.num_tasks("train"), spec.num_tasks("eval")) == (400, 100)
    assert set(prompts_of(spec, "train")).isdisjoint(prompts_of(spec, "eval"))


def test_a_question_stays_on_one_side_however_it_is_worded(tmp_path):
    rows = [
        {
            "prompt": [{"role": "system", "content": system}, {"role": "user", "content": text}],
            "n": n,
        }
        for n in range(50)
        for system in ("Be brief.", "Be kind.")
        for text in (f"Double {n}", f"double  {n}", f"What is twice {n}?")
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    spec = open_environment(dataset_config(path))
    trained, held = (
        {" ".join(question.lower().split()) for _, question in prompts_of(spec, side)}
        for side in ("train", "eval")
    )
    assert held
    assert trained.isdisjoint(held)
    by_key = open_environment(dataset_config(path, task_key="n")).dataset.tasks
    trained, held = ({row.columns["n"] for row in by_key[side]} for side in ("train", "eval"))
    assert (len(trained), len(held), trained & held) == (40, 10, set())
    assert len(by_key["eval"]) == 10  # more wordings are no more evidence
    with pytest.raises(UserError, match="has no 'm'"):
        open_environment(dataset_config(path, task_key="m"))


def test_a_harnesss_tasks_are_split_without_their_ids(tmp_path):
    tasks = [{"id": i, "question": f"q{i % 30}", "hint": i % 60} for i in range(240)]
    harness = {"url": "http://127.0.0.1:9", "tasks": write_rows(tmp_path / "tasks.jsonl", tasks)}
    for fields, field, count in [([], "hint", 12), (["question"], "question", 6)]:
        source = {"harness": harness | {"task_key": fields}, "policy": "tiny", "algo": "grpo"}
        split = open_environment(load_config(source)).tasks
        held = [task[field] for task in split["eval"]]
        assert len(held) == count
        assert {task[field] for task in split["train"]}.isdisjoint(held)


@pytest.fixture
def answered(tmp_path):
    rows = [{"prompt": f"q{i}", "answer": "A"} for i in range(40)]
    return write_rows(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize("stage", ["sft.data", "preference.data"])
def test_a_stage_leaves_out_the_rows_of_held_out_tasks(tmp_path, caplog, answered, stage):
    pairs = [{"prompt": f" Q{i}", "chosen": "A", "rejected": "B"} for i in range(40)]
    algo, data, counted = {
        "sft.data": ("sft", answered, "data/examples"),
        "preference.data": ("dpo", write_rows(tmp_path / "pairs.jsonl", pairs), "data/pairs"),
    }[stage]
    config = dataset_config(answered, f"algo={algo}", f"{stage}={data}", "steps=1")
    last = train(config, tmp_path / "run", progress=False)[-1]
    assert (last[counted], last["eval/tasks"]) == (32, 8)
    assert "left out 8 rows of held-out tasks" in caplog.text


def test_what_an_earlier_run_trained_on_is_not_held_out(tmp_path, answered):
    held = prompts_of(open_environment(dataset_config(answered)), "eval")
    some = write_rows(tmp_path / "some.jsonl", ({"prompt": x, "answer": "A"} for (x,) in held[:3]))
    warm = load_config({"policy": "tiny", "algo": "sft", "steps": 1, "sft": {"data": some}})
    train(warm, tmp_path / "warm", progress=False)
    Path(some).unlink()
    config = dataset_config(answered, "policy.merges=null", f"policy={tmp_path / 'warm'}")
    assert prompts_of(open_environment(config), "eval") == held[3:]
    (tmp_path / "tasks.yaml").write_text(json.dumps(to_dict(dataset_config(answered))))
    for named in ({"policy": str(tmp_path / "warm")}, {"against": [f"{tmp_path / 'warm'}@sft-1"]}):
        assert evaluate(tmp_path / "tasks.yaml", ["checklist.areas=[]"], **named)["tasks"] == 5
    (tmp_path / "warm/trained_on.npz").unlink()  # as in format 2, and its data file is gone too
    assert open_environment(config).held_out == "tasks that may have been trained on"
    gated = "checklist.areas=[]", "checklist.samples=1", "gate.success.min=0"
    result = evaluate(tmp_path / "tasks.yaml", gated, policy=str(tmp_path / "warm"))
    assert list(result["gate"]["failures"]) == ["evaluated_on"]


def test_a_held_out_question_in_a_later_turn_is_not_trained_on(answered):
    config = dataset_config(answered, f"sft.data={answered}", "sft.steps=1")
    spec = open_environment(config)
    for side, is_held_out in [("train", False), ("eval", True)]:
        texts = "Hello.", "Hello.", prompts_of(spec, side)[0][0], "A"
        roles = ["user", "assistant"] * 2
        row = Conversation([{"role": r, "content": x} for r, x in zip(roles, texts, strict=True)])
        assert bool(row_marks(row) & spec.split.marks) == is_held_out


def test_a_run_whose_file_was_edited_holds_out_nothing_that_it_has_trained_on(tmp_path, answered):
    run, config = tmp_path / "run", dataset_config(answered, "eval.tasks=64")
    trained = set(prompts_of(open_environment(config), "train"))
    train(config, run, progress=False)
    kept = [{"prompt": prompt} for (prompt,) in trained]
    write_rows(Path(answered), [*kept, *({"prompt": f"new {i}"} for i in range(8))])
    longer = dataset_config(answered, "eval.tasks=64", "steps=3")
    assert not trained.isdisjoint(prompts_of(open_environment(longer), "eval"))
    last = train(longer, run, progress=False, accept_changes=True)[-1]
    held = prompts_of(open_source(longer, run), "eval")
    assert trained.isdisjoint(held)
    assert (last["eval/tasks"], last["eval/gain"]) == (len(held), 0)


def test_a_run_of_an_earlier_format_keeps_its_pool_and_its_greedy_evaluation(tmp_path):
    train(maps_config(*SMALL, "eval.temperature=0", maps=10**9, ids=100), tmp_path, progress=False)
    # As it was stored: without a record of its tasks, of which many are the same.
    (tmp_path / "trained_on.npz").unlink()
    info = json.loads((tmp_path / "run.json").read_text())
    del info["first_format"]
    (tmp_path / "run.json").write_text(json.dumps(info | {"format_version": 2}))
    stored = (tmp_path / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(stored.replace("1000000000", "120"))
    for steps in (3, 4):
        config = maps_config(*SMALL, f"steps={steps}", maps=120, ids=100)
        train(config, tmp_path, progress=False)
        spec = open_source(config, tmp_path)
        assert spec.num_tasks("train") == 80
        assert set(maps_of(spec, "train")).isdisjoint(maps_of(spec, "eval"))
        last = read_metrics(tmp_path)[-1]
        assert (last["eval/temperature"], last["eval/gain"]) == (0, 0)
        assert 1 < last["eval/tasks"] == spec.num_tasks("eval") < 8
