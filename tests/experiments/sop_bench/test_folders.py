"""Folders in SOP-Bench's format, made up here."""

import json

import pytest

from support.episodes import answer, call, demonstrate, play
from support.runs import TOY, contents
from turnax.experiments import UserError, check_env, collect, load_config, train
from turnax.experiments.config.loading import load_env_config
from turnax.experiments.rollout.environments import open_environment
from turnax.experiments.sop_bench.table import read_table

TOOLS = """
import pathlib
import pandas as pd

class ParcelManager:
    def weigh(self, parcel_id):
        print("weighing")
        table = pd.read_csv(pathlib.Path(__file__).with_name("test_set_with_outputs.csv"){how})
        row = table[table["parcel_id"] == parcel_id].iloc[0]
        return dict(kg=float(row["kg"]), city=row["city"], note=float("nan"))
"""
SCHEMA = {
    "type": "object",
    "properties": {"parcel_id": {"type": "string"}},
    "required": ["parcel_id"],
}
SPEC = {"toolSpec": {"name": "weigh", "description": "Weigh.", "inputSchema": {"json": SCHEMA}}}
ROWS = [["parcel_id", "city", "kg", "is heavy"]]
ROWS += [[f"P{i}", "서울", f"{i}.5", str(i >= 10)] for i in range(20)]
PLAIN = "".join(",".join(row) + "\n" for row in ROWS)
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",").replace("\n", "\r\n")


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "parcels"
    path.mkdir()
    (path / "sop.txt").write_bytes("A parcel of 10 kg is heavy, chéri.".encode("latin-1"))
    (path / "toolspecs.json").write_text(json.dumps([SPEC]))
    (path / "tools.py").write_text(TOOLS.format(how=""))
    (path / "metadata.json").write_text('{"output_columns": ["is heavy"]}')
    (path / "test_set_with_outputs.csv").write_text(PLAIN, "utf-8")
    return path


def opened(folder, *overrides):
    return open_environment(load_env_config(folder, overrides)).make()


def test_a_folder_loads_with_no_label_in_the_prompt_and_is_left_as_it_was(folder, caplog, capsys):
    before, env = contents(folder), opened(folder)
    assert "tools.py, which is code" in caplog.text
    assert "chéri" in env.system_prompt
    assert '<final_output>{"is heavy": ...}</final_output>' in env.system_prompt
    played = play(env, [call("weigh", parcel_id="P0"), answer(**{"is heavy": False})])
    assert json.loads(played.observations[0]) == {"parcel_id": "P0", "city": "서울", "kg": "0.5"}
    assert played.observations[1] == '{"kg": 0.5, "city": "서울", "note": null}'
    assert (played.success, played.metrics["answered"], played.metrics["success_if_answered"]) == (
        1,
        1,
        1,
    )
    assert "success_if_answered" not in play(env, [""] * 16).metrics
    assert (capsys.readouterr().out, contents(folder)) == ("", before)
    report = check_env(folder)
    assert (report["tasks"], report["eval_tasks"], report["problems"]) == (20, 4, [])


@pytest.mark.parametrize(
    ("data", "how"),
    [
        (PLAIN.encode("utf-8-sig"), ""),
        (PLAIN.encode("cp949"), ""),
        (PLAIN.replace(",", "\t").encode("utf-16"), ""),
        (("sep=;\r\n" + SEMICOLONS).encode(), ""),
        (("\n" + PLAIN.replace("\n", ",,\n,,,,,\n\n")).encode(), ""),
        ("".join(",".join(row) + "\r" for row in [ROWS[0], *ROWS[:0:-1]]).encode(), ""),
        (SEMICOLONS.encode("cp949"), ""),
        (SEMICOLONS.encode("cp949"), ', sep=";", decimal=",", encoding="cp949"'),
    ],
    ids=["bom", "cp949", "utf-16", "sep=", "blanks", "reordered", "semicolons", "tools know"],
)
def test_a_csv_as_excel_saves_it_gives_the_same_episodes_and_split(folder, data, how):
    def held_out():
        env = opened(folder)
        return sorted(
            demonstrate(env, "expert", i, split="eval")[:4] for i in range(env.num_eval_tasks)
        )

    expected = held_out()
    (folder / "test_set_with_outputs.csv").write_bytes(data)
    (folder / "tools.py").write_text(TOOLS.format(how=how))
    assert held_out() == expected


def test_numbers_between_semicolons_lose_their_separators(tmp_path):
    (tmp_path / "t.csv").write_text("a;b;c;d\n1.200,25;-1\xa0200,5;1.200;1,2,3", "utf-8")
    assert [*read_table(tmp_path / "t.csv", None).rows[0].values()] == [
        "1200.25",
        "-1200.5",
        "1.200",
        "1,2,3",
    ]


def test_western_text_is_not_mistaken_for_korean(folder):
    (folder / "test_set_with_outputs.csv").write_bytes(
        PLAIN.replace("서울", "Šaľa’s".replace("ľ", "l")).encode("cp1252")
    )
    with pytest.raises(UserError, match=r"env\.encoding=cp1252"):
        opened(folder)
    assert "Šala’s" in play(opened(folder, "env.encoding=cp1252"), []).observations[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tools.py", None, "it lacks tools.py"),
        ("tools.py", "class Tools: pass", "no class whose name ends in Manager"),
        ("tools.py", "def (", "SyntaxError"),
        ("tools.py", "raise SystemExit(1)", "SystemExit"),
        ("sop.txt", "", "is empty"),
        ("toolspecs.json", "{}", "a list of tool specifications"),
        ("toolspecs.json", '[{"toolSpec": {}}]', "an object with a name"),
        ("metadata.json", "{}", "output_columns must be a list"),
        ("metadata.json", '{"output_columns": ["is_heavy"]}', "Did you mean 'is heavy'"),
        ("test_set_with_outputs.csv", "", "needs a header"),
        ("test_set_with_outputs.csv", "a,a\n1,2", "two columns named 'a'"),
        ("test_set_with_outputs.csv", PLAIN + "P9,x", "line 22: 2 cells"),
        ("test_set_with_outputs.csv", PLAIN + 'P9,"x', "line 22"),
        ("test_set_with_outputs.csv", "a,is heavy\n1,2\n1,3", "to hold one out"),
    ],
    ids=range(14),
)
def test_a_broken_folder_is_refused_with_the_cause(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content, "utf-8")
    with pytest.raises(UserError, match=message):
        opened(folder)


def test_check_env_reports_leaking_and_missing_tools(folder):
    (folder / "tools.py").write_text(
        TOOLS.format(how="").replace('float("nan")', 'row["is heavy"]')
    )
    (folder / "toolspecs.json").write_text(json.dumps([SPEC, {"name": "route"}]))
    assert check_env(folder)["problems"] == [
        "tool: tools.py does not implement route",
        "leak: the result of weigh gives away the label 'is heavy'",
    ]


def test_a_schema_that_forbids_its_own_data_is_noted_and_not_enforced(folder):
    strict = json.dumps([SPEC]).replace('"string"', '"string", "minLength": 9')
    (folder / "toolspecs.json").write_text(strict)
    report = check_env(folder)
    assert (report["problems"], "schemas of weigh forbid" in report["notes"][-1]) == ([], True)
    assert play(opened(folder), [call("weigh")]).observations[1].endswith("missing parcel_id")


def test_a_licence_against_training_allows_only_evaluation(folder, tmp_path, monkeypatch):
    (folder / "LICENSE.md").write_text("Please do not use this to train a model.")
    monkeypatch.chdir(tmp_path)
    source = {"env": "parcels", "policy": "tiny", "algo": "grpo"}
    short = [*TOY, "sft.demonstrator=expert"]
    assert load_config(source).env.name == str(folder)
    for start in (train, collect):
        with pytest.raises(UserError, match="allow_training=true"):
            start(load_config(source, short), "out")
    assert (
        train(load_config(source, [*short, "steps=0"]), "out", progress=False)[-1]["eval/tasks"]
        == 4
    )
    assert opened(folder, "env.allow_training=true").no_training is None
