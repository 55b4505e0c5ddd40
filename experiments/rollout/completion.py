"""A greedy turn after each of many contexts, with no environment."""

from collections.abc import Sequence

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.experiments.data.examples import common_start
from turnax.experiments.devices import Devices
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.engine import Engine
from turnax.experiments.rollout.sources import rows_that_fit


def complete(
    model: Model,
    variables: Variables,
    contexts: Sequence[Host],
    turn_tokens: int,
    parallel: int | None,
    devices: Devices,
) -> list[str | None]:
    """None for a context that leaves the model no room. Neighbours share their common start."""
    texts: list[str | None] = [None] * len(contexts)
    fitting = [i for i, context in enumerate(contexts) if len(context) < model.context_length]
    if not fitting:
        return texts
    lengths = [len(contexts[i]) for i in fitting]
    prefix = common_start([contexts[i] for i in fitting], min(lengths) - 1)
    width = max(lengths) - len(prefix) + turn_tokens
    size = min(parallel or rows_that_fit(model.arch, width, devices), len(fitting))
    engine = Engine(model.arch, prefix, size, width, devices)
    engine.open(variables)
    for start in range(0, len(fitting), size):
        batch = fitting[start : start + size]
        room = [min(turn_tokens, model.context_length - len(contexts[i])) for i in batch]
        unread = [contexts[i][len(prefix) :].tolist() for i in batch]
        for i, said in zip(batch, _speak(engine, model, unread, room), strict=True):
            texts[i] = model.chat.decode(said)
    engine.close()
    return texts


def _speak(
    engine: Engine, model: Model, unread: list[list[int]], room: list[int]
) -> list[list[int]]:
    engine.clear(range(len(engine.length)))
    rows = list(range(len(unread)))
    said: list[list[int]] = [[] for _ in rows]
    while rows:
        engine.append(rows, [said[row][-1:] or unread[row] for row in rows])
        tokens, _ = engine.sample(np.array(rows), np.zeros(len(rows)), 0.0)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            said[row].append(token)
        rows = [
            r for r in rows if said[r][-1] not in model.chat.stop_ids and len(said[r]) < room[r]
        ]
    return said
