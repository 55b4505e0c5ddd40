"""Harnesses as a user would write them. As a script, it is a command."""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

from turnax.experiments import Rollout


def ask(rollout, messages):
    body = json.dumps({"messages": messages}).encode()
    with urllib.request.urlopen(f"{rollout.base_url}/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def ascii_agent(rollout, window=None, turns=2):
    """The toy environment `Ascii`."""
    messages, rewards = [user(f"task {rollout.task % 10}")], []
    for turn in range(turns):
        reply = ask(rollout, messages)
        rewards.append(float(reply["content"][:1].isascii()))
        messages += [reply, user("more")]
        messages = [user(f"turn {turn}")] if window and rewards[-1] else messages
    rollout.update_reward(rewards, {"turns": turns}, success=bool(rewards[-1]))


def keyed_agent(rollout):
    for text in ("go", "stop"):
        ask(rollout, [user(text)])
    rollout.update_reward(0, success=False, states=[["same", 1]] * 2 if rollout.task % 2 else "ab")


def forgetful(rollout):
    """Starts a new context after each turn that is paid."""
    ascii_agent(rollout, window=True, turns=3)


def verdict_as_text(rollout):
    ask(rollout, [user("go")])
    rollout.update_reward(0, success="False" if rollout.task % 2 else True)


def two_prompts(rollout):
    for system in ("first", f"second {rollout.task}"):
        ask(rollout, [{"role": "system", "content": "shared"}, user(system), user("go")])
    rollout.update_reward(rollout.task, success=True)


_all_here = threading.Barrier(256)


def crowd(rollout):
    """All 256 are under way at once. Each reports who it is, and a checksum of what it heard."""
    import openai

    client = openai.OpenAI(base_url=rollout.base_url, api_key=rollout.api_key, http_client=_http())
    name = f"{rollout.task}:{threading.get_native_id()}"
    messages, heard = [user(name)], []
    for _ in range(2):
        _all_here.wait(120)
        reply = client.chat.completions.create(model="", messages=messages).choices[0].message
        heard.append(sum(reply.content.encode()))
        messages += [reply, user("more")]
    rollout.update_reward(heard, {"thread": threading.get_native_id()}, success=True)


def _http(made=[], lock=threading.Lock()):  # noqa: B006, B008
    import httpx2

    with lock:
        made[:] = made or [httpx2.Client(limits=httpx2.Limits(max_connections=None), timeout=120)]
    return made[0]


def faulty(rollout):
    """Does what its task says, after it has started a process that leaves its family."""
    fault, folder = rollout.task["fault"], Path(rollout.task["folder"])
    reply = ask(rollout, [user("hello")])
    if fault in ("hang", "crash"):
        daemon = "sleep 600 >/dev/null & echo $!"
        pid = subprocess.check_output(["sh", "-c", daemon], start_new_session=True)
        (folder / f"{int(pid)}.pid").touch()
    if fault == "hang":
        time.sleep(600)
    if fault == "crash":
        raise KeyError(rollout.api_key)
    if fault == "die":
        os._exit(3)
    if fault == "overflow":
        ask(rollout, [user("long " * 100)])
    if fault != "silent":
        rollout.update_reward(len(reply["content"]), success=True)


def ladder(rollout):
    """The toy environment `Ladder`."""
    messages, success = [user(rollout.task["name"])], True
    for _ in range(rollout.task["turns"]):
        messages += [reply := ask(rollout, messages), user("+")]
        if not (success := reply["content"][:1].isascii()):
            break
    rollout.update_reward(float(success), success=success)


def persistent(rollout):
    """Task 0 is solved, 1 never is, 2 has too long a prompt, and 3 is solved by luck."""
    messages = [user("long " * 100 if rollout.task == 2 else "go")]
    while True:
        messages += [reply := ask(rollout, messages), user("more")]
        if rollout.task == 0 or (rollout.task == 3 and reply["content"][:2].isascii()):
            return rollout.update_reward(-5, success=True)


def idle(rollout):
    rollout.update_reward(1, success=True)


if __name__ == "__main__":
    assert os.environ["OPENAI_BASE_URL"] == os.environ["ANTHROPIC_BASE_URL"]
    assert "TURNAX_KEY" not in os.environ
    assert Rollout.from_env() is Rollout.from_env()
    assert not {"TURNAX_REWARD_URL", "TURNAX_TASK_FILE"} & os.environ.keys()
    globals()[sys.argv[1]](Rollout.from_env())
