"""The benchmark's environment as a harness on the `openai` SDK. It imports no JAX."""

import functools
from typing import Any

import numpy as np

from turnax.experiments.serving.harness.client import Rollout
from turnax.experiments.studies.benchmark.workloads import Workload, random_reply, random_text


def play(rollout: Rollout) -> None:
    workload, rng = Workload(**rollout.task), np.random.default_rng(rollout.seed)
    client = _client().with_options(base_url=rollout.base_url, api_key=rollout.api_key)
    system = [{"role": "system", "content": workload.system_prompt}] * bool(workload.system)
    text, messages, rewards = random_text(workload, rng, workload.prompt - 1), system, []
    for _ in range(workload.turns):
        messages.append({"role": "user", "content": text})
        completion = client.chat.completions.create(model="", messages=messages)
        action = completion.choices[0].message.content
        messages.append({"role": "assistant", "content": action})
        rng, text, reward = random_reply(workload, rng, action)
        rewards.append(reward)
    rollout.update_reward(rewards, success=rewards[-1] > 0.5)


@functools.cache
def _client() -> Any:
    import openai

    return openai.OpenAI(api_key="none", base_url="http://127.0.0.1")
