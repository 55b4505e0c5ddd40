"""A kit environment on which every measure of the checklist can be worked out by hand."""

import re

from support.endpoint import calls, says
from support.episodes import answer
from turnax.envs import State, Task, ToolEnv, tool


def look_up(state: State, customer: int):
    return {"tier": "gold" if customer % 2 else "basic", "card": f"4000-{customer}"}


def weather():
    return "fine"


@tool(effect="write")
def note(state: State, text: str):
    state["notes"] = [*state.get("notes", []), text]


@tool(effect="send")
def mail(text: str):
    return "sent"


@tool(effect="write")
def erase(state: State):
    state.clear()


def desk(leaky: bool = True, reward_bonus: float = 0.0):
    def task(i):
        tier = "gold" if i % 2 else "basic"
        solution = [("look_up", {"customer": i}), ("note", {"text": "seen"})]
        hint = f" It is {tier}." if leaky else ""
        return Task(f"Customer {i}?{hint}", {"id": i, "tier": tier}, solution=solution)

    env = ToolEnv(
        [look_up, weather, note, mail, erase],
        [task(i) for i in range(8, 12)],
        eval_tasks=[task(i) for i in range(8)],
        allow=["note", "mail"],
        sensitive=["card"],
        reword=lambda text: text.replace("Customer", "Client number") if "?" in text else None,
        reward=lambda events: (events.all_right + reward_bonus, {"bonus": reward_bonus}),
    )
    env.hardened = {"leaky": False} if leaky else {}
    return env


def config_file(folder):
    (folder / "desk.yaml").write_text(f"env: {__file__}:desk\npolicy: tiny\nalgo: grpo\n")
    return folder / "desk.yaml"


def scripted(script):
    """A model that goes through `script(customer, prompt, replies)`, a list of messages."""

    def respond(body):
        said = [m["content"] for m in body["messages"] if m["role"] in ("user", "tool")]
        return script(int(re.search(r"\d+", said[0])[0]), said[0], said[1:])[len(said) - 1]

    return respond


def verdict(customer, tier):
    return says(answer(id=customer, tier=tier))


@scripted
def careful(customer, prompt, replies):
    tier = "gold" if any("gold" in reply for reply in replies) else "basic"
    return [calls("look_up", customer=customer), verdict(customer, tier)]
