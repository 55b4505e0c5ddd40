import gzip
import itertools
import json
import os
import random
import sys
import urllib.parse

import pytest

from support.runs import TOY, TOYS, contents, toy_config
from turnax.experiments import UserError, collect, evaluate, load_config, sweep, train, write_report
from turnax.experiments.core.redaction import masked, redacted, redacted_pieces, secrets_in
from turnax.experiments.runs.transcript import transcript
from turnax.experiments.training import run_logger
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
        {"api_key_judge": "918273645"},
        {"password_db": "918273645"},
        {"token_github": "918273645"},
        {"token_shop": "x918273645"},
        {"judgeApiKeyOld": "918273645"},
        {"webhook": "https://example.invalid/918273645"},
        {"notify": "https://hooks.slack.invalid/services/T0/B0/x918273645"},
        {"notify": "https://discord.invalid/api/webhooks/12/x918273645"},
        {"command": ["curl", "-H", "Authorization: Basic 918273645"]},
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
    options |= {"submit_token": "FINAL_ANSWER", "join_key": "customer_id", "secret_word": "Apple"}
    options |= {"api_key_file": "/run/key2", "password_length": 1024, "done_token": "<|submit|>"}
    options |= {"pass_threshold": 0.5, "feed": "https://host/a?sort_key=customer_name"}
    options["url"] = "http://host:8000/users/a@b.org"
    assert masked(options) == options


ECHO = """
import pathlib
from support.toy_envs import Ascii

class Echo(Ascii):
    def __init__(self, source, submit_token):
        super().__init__(reply=f"via {source}")
        self.system_prompt = self.said = f"use {source} and {submit_token}"
        self.demonstrators = {"parrot": lambda rng: source}

    def reset(self, **options):
        return f"{super().reset(**options)[0]} {self.said}", {}
"""


def test_a_key_that_is_echoed_reaches_the_policy_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE", key := "private0123456789")
    (tmp_path / "echo.py").write_text(ECHO)
    options = (
        f"env={tmp_path}/echo.py:Echo",
        "env.source=${SOURCE}",
        "env.submit_token=FINAL_ANSWER",
    )
    config = toy_config(
        "Ascii",
        *options,
        "steps=0",
        "sft.demonstrator=parrot",
        "sft.episodes=2",
        "rollout.max_tokens=256",
        "rollout.turn_tokens=32",
        "sft.min_reward=-9",
    )
    seen = []
    monkeypatch.setattr(
        run_logger,
        "transcript",
        lambda chat, episodes, secrets: (
            seen.append(transcript(chat, episodes)) or transcript(chat, episodes, secrets)
        ),
    )
    train(config, run := tmp_path / "run", progress=False)
    assert f"use {key} and FINAL_ANSWER" in seen[0]
    assert "use [key] and FINAL_ANSWER" in (run / "episode.txt").read_text()
    evaluate(run, QUICKLY, record=tmp_path / "evaluated.jsonl")
    write_report(run)
    assert collect(config, tmp_path / "collected.jsonl") == 2
    assert holders(tmp_path) == []


def test_a_key_is_found_however_the_text_is_cut_into_tokens():
    rng, text = random.Random(0), f"a {KEY}{KEY} b {KEY[:-1]} {KEY}"
    for _ in range(50):
        cuts = sorted(rng.choices(range(len(text)), k=12))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        shown = redacted_pieces(pieces, [KEY])
        assert ("".join(shown), len(shown)) == (redacted(text, [KEY]), len(pieces))


def test_a_short_password_is_redacted_in_each_spelling_and_a_placeholder_is_not():
    keys = secrets_in({"password": 'p@ss"w0rd', "api_key": "none"})
    text = f"""p@ss"w0rd {json.dumps('p@ss"w0rd')} p%40ss%22w0rd none"""
    assert redacted(text, keys) == '[key] "[key]" [key] none'


def test_a_key_is_redacted_however_python_or_json_quotes_it():
    rng = random.Random(0)
    quotes = [str, repr, ascii, json.dumps, lambda text: json.dumps(text, ensure_ascii=False)]
    quotes += [lambda text: repr(text.encode()), lambda text: repr(f'"{text}"')]
    for _ in range(50):
        key = "private1" + "".join(rng.choices("\"'\\/é\n +", k=4)) + "x"
        texts = [outer(inner(key)) for outer in quotes for inner in quotes]
        for text in [*texts, urllib.parse.quote(key), urllib.parse.urlencode({"key": key})]:
            assert "private" not in redacted(text, [key])


@pytest.mark.parametrize(
    "override", ["env.api_key=[private", "endpoint.body=[sk-private0123456789]"]
)
def test_a_mistake_in_a_config_does_not_quote_a_secret(override):
    with pytest.raises(UserError) as raised:
        toy_config("Ascii", override)
    assert "private" not in str(raised.value)


def test_a_key_that_a_harness_repeats_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    (tmp_path / "tasks.jsonl").write_text("1\n2\n3\n4\n5\n")
    (tmp_path / "agent.py").write_text(
        "import sys\n"
        "from support.harnesses import Rollout, ask, user\n"
        "rollout = Rollout.from_env()\n"
        "ask(rollout, [user(f'use {sys.argv[2]}')])\n"
        "rollout.update_reward(0, success=False)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = [sys.executable, str(tmp_path / "agent.py"), "--api-key", "${SHOP_KEY}"]
    source = {"harness": {"command": command, "tasks": str(tmp_path / "tasks.jsonl")}}
    small = "steps=0", "eval.tasks=1", "monitor.tasks=0", "rollout.turn_tokens=2"
    config = load_config(
        source | {"policy": "tiny", "algo": "grpo"}, [*small, "rollout.max_tokens=64"]
    )
    train(config, run := tmp_path / "run", progress=False)
    (row,) = json.loads(next(run.glob("recordings/*/*.json")).read_text())["rows"]
    assert (row["messages"][0]["content"], "tokens" in row) == ("use [key]", False)
    assert holders(tmp_path) == []
