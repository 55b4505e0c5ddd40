"""The real server on loopback, with a policy whose words are scripted."""

import contextlib
import json

import httpx2
import numpy as np
import openai
import pytest

from support.models import ScriptedRunner
from turnax.experiments import Rollout, serve
from turnax.experiments.inference import engine
from turnax.experiments.models.model import read_model

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Now.", "parameters": {"type": "object"}},
}


def user(text):
    return {"role": "user", "content": text}


def scripted_runner(tokenizer, script):
    """Says `script(context)` a character at a time, which is not how text would be tokenised."""

    def runner(model, prefix, cache, devices):
        def tokens(context):
            text = script(tokenizer.decode(prefix.tolist() + context, False))
            return (i for x in [*text, "<stop>"] for i in tokenizer.encode(x).ids)

        return ScriptedRunner(cache, tokens)

    return runner


@contextlib.contextmanager
def scripted(model, script, *overrides, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            engine, "ModelRunner", scripted_runner(read_model(model).chat.tokenizer, script)
        )
        with serve(model, overrides, **options) as server:
            yield server


def post(url, body, key=None, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body)
    headers |= {"authorization": f"Bearer {key}"} if key else {}
    return _CLIENT.post(url, content=content, headers=headers)


def complete(rollout, stream=False, **query):
    query = {"model": "m", "messages": [user("Hi")]} | query
    with openai.OpenAI(base_url=rollout.base_url, api_key=rollout.api_key, timeout=120) as client:
        if not stream:
            return client.chat.completions.create(**query)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **query):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


def open_episode(server, task=None, key=None):
    return Rollout.from_json(post(f"{server.url}/episodes", {"task": task}, key).json())


def recorded(folder, rollout):
    (path,) = folder.rglob(rollout.base_url.split("/")[-2] + ".json")
    return json.loads(path.read_text())


def trained_text(row, tokenizer):
    """Of each turn that the row trains."""
    tokens, turn = np.array(row["tokens"]), np.array(row["turn"])
    return [tokenizer.decode(tokens[turn == t].tolist()) for t in sorted(set(turn) - {-1})]


_CLIENT = httpx2.Client(trust_env=False, timeout=60)
