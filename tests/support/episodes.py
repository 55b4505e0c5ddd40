"""Plays text environments by hand."""

from typing import NamedTuple

import numpy as np

from turnax.envs.messages import answer_message, call_message


def call(name, /, **arguments):
    return call_message(name, arguments)


def answer(**fields):
    return answer_message(fields)


class Played(NamedTuple):
    messages: list
    observations: list  # the prompt first
    total: float
    success: bool
    metrics: dict
    over: bool


def play(env, messages, task=0, seed=0, split="train"):
    """`messages` may be a generator, which is asked only while the episode lasts."""
    said, total, info, over = [], 0.0, {}, False
    observations = [env.reset(seed=seed, options={"task": task, "split": split})[0]]
    for message in messages:
        observation, reward, terminated, truncated, info = env.step(message)
        said.append(message)
        observations.append(observation)
        total += reward
        if over := terminated or truncated:
            break
    return Played(said, observations, total, info.get("success"), info.get("metrics"), over)


def demonstrate(env, name, task, seed=0, split="train"):
    rng = np.random.default_rng([seed, task])
    return play(env, iter(lambda: env.demonstrators[name](rng), None), task, seed, split)
