"""A dataset's tools from an MCP server, which is a real one on the official SDK."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import support
from support.runs import contents
from turnax.experiments import UserError, load_config, open_environment, train
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.sources import find_sources

SERVER = Path(support.__file__).with_name("mcp_server.py")
REWARD = (
    "def reward(completions, **_):\n    return [float('total' in str(x)) for x in completions]\n"
)


def config_of(folder, tools=None, *overrides):
    shutil.copy(SERVER, folder / "my server.py")
    rows = [{"prompt": [{"role": "user", "content": f"Count to {i}."}]} for i in range(20)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "mine.py").write_text(f"{REWARD}\n\ndef add(a: int) -> int:\n    return a\n")
    tools = tools or f"mcp:{sys.executable} 'my server.py'"
    env = {"name": "rows.jsonl", "reward": "mine.py:reward", "tools": tools}
    (folder / "run.yaml").write_text(json.dumps({"env": env, "policy": "tiny", "algo": "grpo"}))
    return load_config(folder / "run.yaml", list(overrides))


def call(env, name, **arguments):
    return env.step(json.dumps({"name": name, "arguments": arguments}))[0]


def test_each_episode_has_a_session_and_a_process_of_its_own(tmp_path):
    config = config_of(tmp_path)
    assert "env.tools/my server.py" in find_sources(config)
    spec = open_environment(config)
    assert [tool["function"]["name"] for tool in spec.tools] == ["add", "process"]
    with spec.make() as env, spec.make() as other:
        env.reset(seed=0)
        other.reset(seed=0)
        assert [call(x, "add", amount=2) for x in (env, other, env)] == ["total 2"] * 2 + [
            "total 4"
        ]
        assert "only goes up" in call(env, "add", amount=-1)
        assert "bad arguments" in call(env, "add", amount="1")
        processes = [int(call(x, "process")) for x in (env, other)]
        assert env.step("Done.")[2]
        assert [*map(psutil.pid_exists, processes)] == [False, True]

        env.reset(seed=0)
        with pytest.raises(ConnectionError, match="server has gone"):
            call(env, "process", crash=True)
        env.reset(seed=0)
        assert call(env, "add", amount=1) == "total 1"
    assert not psutil.pid_exists(processes[1])


def test_a_server_at_an_address(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = config_of(tmp_path, f"mcp:http://127.0.0.1:{port}/mcp")
    with (
        subprocess.Popen([sys.executable, SERVER, str(port)]) as server,
        contextlib.ExitStack() as end,
    ):
        end.callback(server.kill)
        while server.poll() is None and not psutil.Process(server.pid).net_connections("tcp"):
            time.sleep(0.1)
        with open_environment(config).make() as env:
            env.reset(seed=0)
            assert call(env, "add", amount=3) == "total 3"


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("mcp:", "followed by a command or a URL"),
        ("mcp:no-such-program", "did not start.*no-such-program"),
        (
            f"mcp:{sys.executable} -c 'raise SystemExit(\"no database\")'",
            "(?s)not start.*no database",
        ),
        ("mcp:http://me:secret@127.0.0.1/mcp", "no login"),
        (["mine.py:add", f"mcp:{sys.executable} {SERVER}"], "two tools named add"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_at_the_start(tmp_path, tools, message):
    with pytest.raises(UserError, match=message):
        open_environment(config_of(tmp_path, tools))


def test_a_variable_reaches_a_server_as_it_is_and_stays_out_of_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "zq81'Hk2'Lm9w77")
    code = "import os; x = os.environ['TOKEN']; raise SystemExit(f'{x} is {x[::-1]} backwards')"
    (tmp_path / "echo.py").write_text(code)
    with pytest.raises(UserError) as error:
        open_environment(config_of(tmp_path, f"mcp:env TOKEN=${{TOKEN}} {sys.executable} echo.py"))
    assert f"[key] is {secret[::-1]} backwards" in str(error.value)


@pytest.mark.slow
def test_a_run_trains_with_its_tools(tmp_path, monkeypatch):
    def turns(amount):
        called = json.dumps({"name": "add", "arguments": {"amount": 1}})
        said = [
            ("user", f"Count to {amount // 2}."),
            ("assistant", called if amount % 2 else "No."),
        ]
        said += [("tool", "total 1"), ("assistant", "Done.")] * (amount % 2)
        return {"messages": [{"role": x, "content": text} for x, text in said], "tools": offered}

    offered = open_environment(config_of(tmp_path)).tools

    (tmp_path / "sft.jsonl").write_text("\n".join(json.dumps(turns(i)) for i in range(60, 180)))
    keys = f"sft.data={tmp_path / 'sft.jsonl'}", "sft.steps=150", "steps=2", "devices=1"
    keys += "rl.tasks=2", "rl.group_size=4", "eval.tasks=1", "eval.every=0", "env.max_turns=2"
    monkeypatch.setenv("WHERE", secret := "hK29xq81Lm0PzW47aB")
    tools = f"mcp:env PLACE=${{WHERE}} {sys.executable} 'my server.py'"
    rows = train(config_of(tmp_path, tools, *keys), tmp_path / "run", progress=False)
    assert not any(secret.encode() in content for content in contents(tmp_path / "run").values())
    assert open_environment(RunFolder(tmp_path / "run").config()).tools
    steps = [row for row in rows if "rollout/reward/mean" in row]
    assert len(steps) == 2
    assert any(0 < row["rollout/reward/mean"] < 1 and row["train/grad_norm"] > 0 for row in steps)
    assert not [x for x in psutil.Process().children(True) if "server.py" in " ".join(x.cmdline())]
