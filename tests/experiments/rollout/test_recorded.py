"""Recorded rollouts, with a real model: against hosted ones, and against the trainer."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from support import harnesses
from support.models import plain_logp, write_model
from support.runs import TURNAX, learner_for, player_and_weights, toy_config
from support.serving import scripted_runner, trained_text
from turnax.algos.batch import to_tokens, trained_rows
from turnax.algos.trajectory import End, concatenate
from turnax.experiments import (
    Rollout,
    UserError,
    convert_data,
    evaluate,
    load_config,
    train,
    write_report,
)
from turnax.experiments.config.loading import to_dict
from turnax.experiments.inference import engine
from turnax.experiments.models import compute
from turnax.experiments.models.model import read_model
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks.harness import open_harness

HARNESSES = Path(harnesses.__file__)
REQUEST = RolloutRequest("train", np.arange(4), 8, 0.7, (0, "rl", 1), with_states=True)
SMALL = "rollout.max_tokens=64", "rollout.turn_tokens=4", "eval.tasks=4", "steps=2"


def config_of(folder, how, *overrides, tasks=range(20)):
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    (folder / "eval.jsonl").write_text("\n".join(map(json.dumps, range(100, 104))))
    how = {"function": f"{HARNESSES}:{how}"} if isinstance(how, str) else how
    files = {"tasks": str(folder / "tasks.jsonl"), "eval_tasks": str(folder / "eval.jsonl")}
    source = {"harness": how | files, "policy": "tiny", "algo": "grpo"}
    return load_config(source, [*SMALL, *overrides])


def play(config, request=REQUEST):
    player, variables = player_and_weights(config)
    with player:
        return player.rollouts(variables, request), player, variables


def gap_to_a_plain_model(episodes, player, variables, temperature):
    """Each row runs alone, so this also shows that it holds the whole context of its turns."""
    tokens = episodes.tokens.reshape(-1, episodes.row_width)
    plain = jax.jit(plain_logp, static_argnums=0)
    logp = plain(player.model.arch, variables, episodes.prefix, tokens, temperature)
    return np.abs(logp.reshape(episodes.logp.shape) - episodes.logp)[episodes.turn >= 0].max()


def test_a_harness_keeps_each_turns_context_in_an_accelerators_cache(tmp_path, monkeypatch):
    preferred = compute.preferred_compute
    monkeypatch.setattr(
        compute, "preferred_compute", lambda arch, *_: preferred(arch, "float32", "gpu")
    )
    episodes, player, variables = play(config_of(tmp_path, "ascii_agent", "rollout.parallel=5"))
    assert gap_to_a_plain_model(episodes, player, variables, REQUEST.temperature) < 1e-4


@pytest.mark.parametrize("devices", [1, 2])
def test_a_harness_gives_the_episodes_of_its_environment_for_as_much_work(tmp_path, devices):
    hosted_config = toy_config("Ascii", f"devices={devices}", "env.prompt=task", "policy.merges=0")
    hosted, hosting, _ = play(hosted_config)
    tasks = hosting.tokenized.env.task_ids["train"].tolist()
    episodes, player, _ = play(
        config_of(tmp_path, "ascii_agent", f"devices={devices}", tasks=tasks)
    )
    sampled = hosted.turn >= 0
    for name in ("tokens", "turn"):
        np.testing.assert_array_equal(*(getattr(e, name)[sampled] for e in (episodes, hosted)))
    np.testing.assert_allclose(episodes.logp, hosted.logp, atol=1e-5)
    np.testing.assert_array_equal(episodes.rewards[:, :2], hosted.rewards[:, :2])
    np.testing.assert_array_equal(episodes.success, hosted.success)
    assert episodes.states[:, :3].tolist() == hosted.states[:, :3].tolist() == [[0, 1, -1]] * 32
    # A context's last token may be computed again, and a prompt on each device.
    most = (
        hosting.rollouts.engine.cache.computed_tokens + 2 * len(hosted.task) + 4 * 7 * (devices - 1)
    )
    assert player.rollouts.engine.engine.cache.computed_tokens <= most < episodes.length.sum() + 64


@pytest.mark.parametrize(("name", "rows"), [("forgetful", 4), ("two_prompts", 2)])
def test_the_trainers_log_probs_are_the_samplers(tmp_path, llama_folder, name, rows):
    overrides = f"policy={llama_folder}", "rollout.parallel=3", "harness.parallel=16"
    episodes, player, variables = play(config_of(tmp_path, name, *overrides))
    assert episodes.length.shape == (32, rows)
    assert set(episodes.num_turns) == {min(rows, 3)}
    assert gap_to_a_plain_model(episodes, player, variables, 0.7) < 1e-4
    trained = trained_rows(episodes.prefix, episodes.tokens, episodes.turn)._replace(
        rows_per_episode=rows
    )
    assert np.abs(learner_for(player).score(variables, trained, 0.7) - episodes.logp).max() < 1e-4


def test_batches_with_other_rows_and_prefixes_join(tmp_path, llama_folder):
    policy = f"policy={llama_folder}"
    parts = [play(config_of(tmp_path, name, policy)) for name in ("ascii_agent", "two_prompts")]
    assert [len(episodes.prefix) > 1 for episodes, *_ in parts] == [False, True]
    joined = concatenate([episodes for episodes, *_ in parts])
    assert joined.length.shape == (64, 2)
    assert gap_to_a_plain_model(joined, *parts[0][1:], 0.7) < 1e-4


def test_256_episodes_at_once_lose_and_mix_up_nothing(tmp_path):
    request = RolloutRequest("train", np.arange(32), 8, 1.0, (0,))
    config = config_of(tmp_path, "crowd", "rl.tasks=32", tasks=range(32))
    episodes, player, variables = play(config, request)
    assert episodes.valid.all()
    assert episodes.length.shape == (256, 1)
    decode = player.model.chat.decode
    for i, thread in enumerate(episodes.metrics["thread"]):
        tokens, turn = episodes.tokens[i], episodes.turn[i]
        assert decode(tokens.tolist()).startswith(f"{i // 8}:{thread:.0f}<|assistant|>")
        heard = [sum(decode(tokens[turn == t].tolist()).encode()) for t in range(2)]
        assert episodes.rewards[i, :2].tolist() == heard
    assert len(set(episodes.metrics["thread"])) == 256
    assert gap_to_a_plain_model(episodes, player, variables, 1.0) < 1e-4


@pytest.mark.slow
def test_a_run_learns_keeps_its_episodes_and_is_reported_and_evaluated(tmp_path):
    overrides = "rl.learning_rate=3e-3", "eval.samples=32", "eval.temperature=1", "eval.every=0"
    config, run = config_of(tmp_path, "forgetful", "steps=30", *overrides), tmp_path / "run"
    rows = train(config, run, progress=False)
    assert rows[0]["eval/success"] < 0.65 < 0.85 < rows[-1]["eval/success"]
    assert max(row["analysis/logp_gap/max"] for row in rows[1:]) < 1e-4
    assert {"alarm/reward_hacking", "alarm/stall", "curriculum/mastered"} < rows[-1].keys()
    kept = [json.loads(path.read_text()) for path in (run / "recordings" / "rl-7").iterdir()]
    assert [(episode["policy_version"], episode["split"]) for episode in kept] == [
        ("rl-7", "train")
    ] * 32
    assert '"new_row":true' in write_report(run).read_text()
    assert {t for episode in kept for t in episode["temperatures"]} == {1}
    convert_data(run, tmp_path / "sft.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "sft.jsonl").open()]
    assert len({line["episode"] for line in lines}) == 30 * 32  # and none of an evaluation
    assert {line["task"] for line in lines} == set(range(20))

    result = evaluate(run, ["checklist.areas=[success, robustness, efficiency]"])
    assert result["success"] == rows[-1]["eval/success"]
    assert "harness" in result["checklist"]["robustness"]["shuffled_tools_change"]["not_measured"]


@pytest.mark.parametrize("algo", ["dapo", "gspo", "turn_grpo"])
@pytest.mark.slow
def test_algorithms_that_regroup_or_read_whole_episodes_train_on_split_ones(tmp_path, algo):
    config = config_of(tmp_path, "forgetful", f"algo={algo}", "rl.kl_coef=0.1", "rl.group_size=2")
    row = train(config, tmp_path / "run", progress=False)[1]
    assert row["train/grad_norm"] > 1e-2 > 1e-4 > row["analysis/logp_gap/max"] >= row["train/kl"]


@pytest.mark.parametrize("kind", ["function", "command"])
@pytest.mark.slow
def test_a_harness_that_fails_is_ended_counted_and_paid_least(tmp_path, caplog, kind):
    faults = ["none", "hang", "crash", "silent", "overflow"]
    tasks = [{"fault": fault, "folder": str(tmp_path)} for fault in [*faults, "die"]]
    how = "faulty" if kind == "function" else {"command": [sys.executable, HARNESSES, "faulty"]}
    player, variables = player_and_weights(config_of(tmp_path, how, tasks=tasks))
    with player:

        def run(*tasks):
            return player.rollouts.episodes(
                variables, RolloutRequest("train", np.array(tasks), 1, 1, (0,))
            )

        run(0)  # so that nothing compiles within the time-out
        object.__setattr__(player.source.config, "timeout", 6)
        none, hang, crash, silent, overflow = played = run(*range(5))
        assert [r.end for r in played] == [End.FINISHED, *[End.AGENT_ERROR] * 3, End.TOKEN_LIMIT]
        assert (none.error, hang.error) == (None, "no reward in 6 s")
        assert "KeyError: '[key]'" in crash.error
        assert "no call of update_reward" in silent.error
        assert (overflow.error, overflow.success, overflow.rewards) == (None, False, [0])
        assert max(x.total_reward for x in (hang, crash, silent)) < overflow.total_reward
        assert "in faulty" in caplog.text  # its traceback
        assert "60% of episodes lost" in caplog.text
        assert len(list(tmp_path.glob("*.pid"))) >= 2
        wait_until_gone(tmp_path)

        with pytest.raises(
            UserError, match=r"failed in every episode, with .*(its process died|exit status 3)"
        ):
            run(5)
        object.__setattr__(player.source.config, "limit_reward", -1)
        assert [(r.end, r.rewards) for r in run(4)] == [(End.TOKEN_LIMIT, [-1])]


def test_raising_at_a_limit_is_a_failure_and_a_long_prompt_is_left_out(tmp_path, caplog):
    config = config_of(tmp_path, "persistent", "rollout.max_turns=2")
    episodes, *_ = play(config, RolloutRequest("train", np.arange(4), 8, 1.0, (0,)))
    ends, returns = episodes.end.reshape(4, 8), episodes.returns.reshape(4, 8)
    assert [set(group) for group in ends.tolist()] == [
        {End.FINISHED},
        {End.TURN_LIMIT},
        {End.ENV_ERROR},
        {End.FINISHED, End.TURN_LIMIT},
    ]
    assert episodes.success.tolist() == (episodes.end == End.FINISHED).tolist()
    assert [set(returns[i]) for i in (1, 3)] == [{0}, {-5}]  # giving up never pays
    assert "does not fit rollout.max_tokens (64)" in caplog.text
    assert episodes.truncated_turns.sum() > 0.9 * episodes.num_turns.sum()


@pytest.mark.parametrize(
    ("tasks", "left", "kind"),
    [
        (range(102), [102, 103], "held-out tasks"),
        (range(104), [100, 101, 102, 103], "training tasks"),
    ],
)
def test_a_training_task_is_not_reported_as_held_out(tmp_path, tasks, left, kind):
    harness = open_harness(config_of(tmp_path, "idle", tasks=tasks).harness)
    assert (harness.tasks["eval"], harness.held_out) == (left, kind)


def wait_until_gone(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(is_alive(int(path.stem)) for path in folder.glob("*.pid")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("kind", ["function", "command"])
@pytest.mark.slow
def test_killing_the_trainer_ends_the_harness_and_its_daemons(tmp_path, kind):
    how = "faulty" if kind == "function" else {"command": [sys.executable, HARNESSES, "faulty"]}
    config = config_of(
        tmp_path,
        how,
        "harness.parallel=2",
        "eval.split=train",
        tasks=[{"fault": "hang", "folder": str(tmp_path)}],
    )
    (tmp_path / "config.yaml").write_text(json.dumps(to_dict(config)))
    with subprocess.Popen(
        [*TURNAX, "train", "config.yaml", "eval.samples=2"], cwd=tmp_path
    ) as trainer:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert trainer.poll() is None
            time.sleep(0.1)
        for process in psutil.Process(trainer.pid).children(recursive=True):
            (tmp_path / f"{process.pid}.pid").touch()
        trainer.kill()
    wait_until_gone(tmp_path)


def test_lost_episodes_give_no_gradient(tmp_path):
    tasks = [{"fault": fault, "folder": ""} for fault in ("none", "silent")]
    request = RolloutRequest("train", np.arange(2), 4, 1.0, (0,))
    episodes, *_ = play(config_of(tmp_path, "faulty", tasks=tasks), request)
    assert episodes.valid.tolist() == [True] * 4 + [False] * 4
    assert not to_tokens(episodes, np.ones(8))[4:].any()


@pytest.mark.parametrize("later", [False, True])
def test_a_service_may_report_before_or_after_it_answers(tmp_path, later):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/health" else 404)
            self.end_headers()

        def do_POST(self):
            rollout = Rollout.from_json(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            work = threading.Timer(0.1, harnesses.ascii_agent, [rollout])
            if rollout.task:
                work.start()
                work.join(0 if later else None)
            self.send_response(202 if rollout.task and self.path == "/rollout" else 500)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{service.server_port}"
        request = RolloutRequest("train", np.arange(2), 2, 1.0, (0,))
        episodes, *_ = play(config_of(tmp_path, {"url": url}), request)
        with pytest.raises(UserError, match=r"not healthy .* answered 404"):
            play(config_of(tmp_path, {"url": f"{url}/other"}, "harness.timeout=0.5"))
        service.shutdown()
    assert (episodes.valid.tolist(), episodes.num_turns.tolist()) == ([0, 0, 1, 1], [0, 0, 2, 2])


@pytest.mark.parametrize(
    ("how", "overrides", "message"),
    [
        ("missing", [], "no function or class 'missing'"),
        ("idle", [], "got no turn from the policy"),
        ({"command": "no-such-program"}, [], "no program 'no-such-program'"),
        ({"command": "a 'b"}, [], "cannot be split"),
        ({"url": "http://me:secret@127.0.0.1"}, [], "with no login"),
        ({}, [], "one of function, command and url"),
        ("idle", ["env=game"], "not both"),
        ("idle", ["sft.steps=1", "sft.demonstrator=expert"], "learn from files"),
    ],
)
def test_mistakes_are_named(tmp_path, how, overrides, message):
    with pytest.raises(UserError, match=message):
        train(config_of(tmp_path, how, *overrides), tmp_path / "run", progress=False)


@pytest.mark.slow
def test_mini_swe_agent(tmp_path, monkeypatch):
    def bash(command):
        return json.dumps({"name": "bash", "arguments": {"command": command}})

    done = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")

    def script(context):
        if "notes.txt" not in context:
            return bash("cat notes.txt" if "Read it" in context else "ls")
        return done if "Tool call error" in context else "I forgot the call."

    model = write_model(tmp_path / "model", max_position_embeddings=6000)
    tokenizer = read_model(model).chat.tokenizer
    monkeypatch.setattr(engine, "ModelRunner", scripted_runner(tokenizer, script))
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    tasks = [{"model": "openai/policy", "issue": issue} for issue in ("List it", "Read it")]
    command = {"command": [sys.executable, HARNESSES.with_name("mini_swe.py")]}
    limits = f"policy={model}", "rollout.max_tokens=6000", "rollout.turn_tokens=128"
    player, variables = player_and_weights(config_of(tmp_path, command, *limits, tasks=tasks))
    with player:
        listed, read = player.rollouts.episodes(
            variables, RolloutRequest("train", np.arange(2), 1, 1, (0,))
        )
    assert (listed.metrics, listed.success) == ({"Submitted": 1}, True)
    # It drops the malformed reply from its history.
    rows = [trained_text(vars(row), tokenizer) for row in listed.rows]
    assert rows == [[bash("ls"), "I forgot the call."], [done]]
    assert (read.metrics, read.end) == ({"ContextWindowExceededError": 1}, End.TOKEN_LIMIT)


def test_a_verdict_that_is_text_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"success: expected true or false.* not 'False'"):
        play(
            config_of(tmp_path, "verdict_as_text"),
            RolloutRequest("train", np.arange(4), 8, 1.0, (0,)),
        )


def test_a_harness_may_give_its_own_keys_for_the_states(tmp_path):
    episodes, *_ = play(config_of(tmp_path, "keyed_agent"))
    assert episodes.states[::8, :3].tolist() == [[0, 1, -1], [0, 0, -1]] * 2
