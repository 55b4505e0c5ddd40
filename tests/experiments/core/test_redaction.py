import gzip
import sys

import pytest

from support.runs import TOY, TOYS, contents
from turnax.experiments import UserError, evaluate, sweep, write_report
from turnax.experiments.core.redaction import masked
from turnax.scripts.cli import main

KEY = "a-very-private-key"
QUICKLY = ["checklist.areas=[]"]


def holders(folder):
    return [
        name
        for name, data in contents(folder).items()
        if b"private" in bytes(name) + (gzip.decompress(data) if name.suffix == ".gz" else data)
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"api_key": "x", "openaiKey": "x"}, {"api_key": "<secret>", "openaiKey": "<secret>"}),
        ({"headers": {"X-Api-Key": "x"}}, {"headers": {"X-Api-Key": "<secret>"}}),
        ({"credentials": {"user": ["x"]}}, {"credentials": {"user": ["<secret>"]}}),
        ({"db": "postgres://me:p@ss@host/db"}, {"db": "postgres://me:<secret>@host/db"}),
        ({"url": "https://a/b?token=12345678&c=d"}, {"url": "https://a/b?token=<secret>&c=d"}),
        ({"note": "use sk-0123456789abcdef"}, {"note": "use <secret>"}),
        ({"run": ["a", "--api-key", "x", "b"]}, {"run": ["a", "--api-key", "<secret>", "b"]}),
        ({"eos_token": "</s>", "answer_key": "a", "max_tokens": 5, "monkey": "a"}, None),
        ({"key_variable": "KEY", "name": "/data/hf_models_from_last_year"}, None),
        ({"uri": "postgres://me:$PASSWORD@host/db", "url": "http://host:80/a@b"}, None),
    ],
)
def test_secrets_are_known_by_name_or_by_shape(given, expected):
    assert masked(given) == (expected or given)


def test_no_stored_file_and_no_tracker_holds_a_secret(tmp_path, monkeypatch):
    secrets = [f"env.api_key={KEY}", "env.database=postgres://me:private-too@host/db"]
    command = ["train", "game", f"env={TOYS}:Keyed", "sft.steps=0", *TOY, "rl.tasks=4", *secrets]
    command += ["rl.minibatches=1", "eval.pass_k=0", "endpoint.body={api_key: private-also}"]
    command += ["wandb.project=test", "wandb.mode=offline", "--out", str(run := tmp_path / "run")]
    monkeypatch.setattr(sys, "argv", ["turnax", *command])
    assert (main(command), main([*command, "steps=3"])) == (0, 0)
    with pytest.raises(UserError, match=r"env\.api_key holds a secret"):
        evaluate(run, QUICKLY)
    evaluate(run, [*QUICKLY, *secrets], record=tmp_path / "episodes.jsonl")
    assert "via [key]" in write_report(run).read_text()
    assert holders(tmp_path) == []


def test_a_secret_from_a_variable_is_read_from_it_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    source = {"env": f"{TOYS}:Keyed", "policy": "tiny", "algo": "grpo"}
    source["grid"] = {"env.api_key": [KEY, "${SHOP_KEY}"]}
    errors = sweep(source, tmp_path, [*TOY, "steps=0"], workers=0)
    assert (list(errors.values()), holders(tmp_path)) == ([None, None], [])
    run = tmp_path / "runs" / next(iter(errors))
    assert evaluate(run, QUICKLY)["tasks"] == 4
    monkeypatch.delenv("SHOP_KEY")
    with pytest.raises(UserError, match=r"\$SHOP_KEY, which is not set"):
        evaluate(run, QUICKLY)


@pytest.mark.parametrize(
    "options",
    [
        {"password": 918273645},
        {"PGPASSWORD": "918273645"},
        {"db_pass": "x918273645"},
        {"api_key_2": "918273645"},
        {"url": "https://abcdefg918273645@host/r.git"},
        {"dsn": "postgresql://bob:a/b#c@918273645@host/db"},
        {"odbc": "Server=x;Uid=bob;Pwd=918273645;"},
        {"body": '{"api_key": "918273645"}'},
        {"command": ["curl", "--user", "bob:918273645", "--pass", "918273645"]},
    ],
)
def test_more_spellings_of_a_secret_are_hidden(options):
    assert "918273645" not in str(masked(options))


def test_an_ordinary_option_with_a_secrets_name_is_kept():
    options = {"key": "price", "auth": "basic", "secret": "apple", "token": 3, "max_tokens": 9}
    options["url"] = "http://host:8000/users/a@b.org"
    assert masked(options) == options
