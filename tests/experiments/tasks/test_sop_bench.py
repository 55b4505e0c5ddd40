"""Folders in SOP-Bench's format, made up here."""

import json

import pytest

from support.episodes import answer, call, demonstrate, play
from support.runs import TOY, contents
from turnax.experiments import UserError, check_env, collect, load_config, train
from turnax.experiments.config.loading import load_env_config
from turnax.experiments.data.csv_table import read_table
from turnax.experiments.tasks.environments import open_env_spec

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
    (path / "sop.txt").write_text("A parcel of 10 kg is heavy, chéri.", "utf-8")
    (path / "toolspecs.json").write_text(json.dumps([SPEC]))
    (path / "tools.py").write_text(TOOLS.format(how=""))
    (path / "metadata.json").write_text('{"output_columns": ["is heavy"]}')
    (path / "test_set_with_outputs.csv").write_text(PLAIN, "utf-8")
    return path


def opened(folder, *overrides):
    return open_env_spec(load_env_config(folder, overrides)).make().unwrapped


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
    ("text", "encoding", "how"),
    [
        ("\ufeff" + PLAIN, None, ""),
        (PLAIN, "cp949", ""),
        (PLAIN.replace(",", "\t"), "utf-16", ""),
        ("sep=;\r\n" + SEMICOLONS, None, ""),
        ("\n" + PLAIN.replace("\n", ",,\n,,,,,\n\n"), None, ""),
        ("".join(",".join(row) + "\r" for row in [ROWS[0], *ROWS[:0:-1]]), None, ""),
        (SEMICOLONS, "cp949", ""),
        (SEMICOLONS, "cp949", ', sep=";", decimal=",", encoding="cp949"'),
    ],
    ids=["bom", "cp949", "utf-16", "sep=", "blanks", "reordered", "semicolons", "tools know"],
)
def test_a_csv_as_excel_saves_it_gives_the_same_episodes_and_split(folder, text, encoding, how):
    def held_out(encoding=None):
        env = opened(folder, f"env.encoding={encoding or 'null'}")
        return sorted(
            demonstrate(env, "expert", i, split="eval")[:4] for i in range(env.num_eval_tasks)
        )

    expected = held_out()
    (folder / "test_set_with_outputs.csv").write_bytes(text.encode(encoding or "utf-8"))
    (folder / "tools.py").write_text(TOOLS.format(how=how))
    assert held_out(encoding) == expected


def cells(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    return [cell for row in read_table(tmp_path / "t.csv", None).rows for cell in row.values()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b;c;d\n1.200,25;-1\xa0200,5;1.200;1,2,3", ["1200.25", "-1200.5", "1200", "1,2,3"]),
        ('a,b\nx,"1.250,50"\ny,3.000', ["x", "1250.50", "y", "3000"]),
        ("a\tb\nx\t1.250,50\ny\t1.003.000", ["x", "1250.50", "y", "1003000"]),
        ("a;b\n0,5;1.2\n1,5;1.100", ["0.5", "1.2", "1.5", "1.100"]),
        ("a;b\n0,5;192.168.100.200", ["0.5", "192.168.100.200"]),
        ("a;b\n2.5;1,250\n3.000;x", ["2.5", "1,250", "3.000", "x"]),
        ('a,b\n3.000,"1,2"\n2.5,x', ["3.000", "1,2", "2.5", "x"]),
        ("a,n,b\nX,1,ok\nY,1,ok\n,2,no", ["X", "1", "ok", "Y", "1", "ok", "", "2", "no"]),
        ("a;b\n0,5;3\xa0000", ["0.5", "3000"]),
        ('a, b\nx, "y, z"', ["x", "y, z"]),
        ("op,x,y\nadd,1,2\nsum,3,4", ["add", "1", "2", "sum", "3", "4"]),
        ("op,x,y\nadd,1,2\nadd,2,2\nadd,3,4", ["add", "1", "2", "add", "2", "2", "add", "3", "4"]),
    ],
    ids=range(12),
)
def test_numbers_are_read_as_their_table_writes_them(tmp_path, text, expected):
    assert cells(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a;b\nx;3.000\ny;4", "line 2, column 'b': the dot in 3.000"),
        ("a;b\nx;0,5\ny;2.5\nz;3.000", "line 4, column 'b': the dot"),
        (PLAIN + "Total,,200,", "line 22.*totals"),
        (SEMICOLONS + "Summe:;;200,0;", "line 22.*totals"),
        (PLAIN + ",,200.0,", "line 22.*totals"),
        (PLAIN + "All parcels,,200,", "line 22.*totals"),
        ("a\tb\n0,5\t3.000", "line 2, column 'b': the dot"),
        ("id,n\na,1\nb,2\nTotal (2 rows),3", "line 4.*totals"),
        ("id,n\na,1\nb,2\nAverage,1.5", "line 4.*totals"),
        ("id,n\na,1\nb,2\nSubtotal,3\nc,4", "line 4.*totals"),
    ],
    ids=range(10),
)
def test_an_ambiguous_number_and_a_totals_row_are_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        cells(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "cp949", "utf-16", "utf-16-le"])
def test_no_encoding_is_guessed(folder, encoding):
    text = PLAIN.replace("서울", "5 °C")
    (folder / "test_set_with_outputs.csv").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r"env\.encoding="):
        opened(folder)
    env = opened(folder, f"env.encoding={encoding}")
    assert ("5 °C" in play(env, []).observations[0], "chéri" in env.system_prompt) == (True, True)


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
