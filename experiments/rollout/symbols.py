"""A declared environment's calls and observations as token ids, in JAX.

This is `turnax.envs.text` for a tokenizer in which each symbol is one token. It gives the tokens
that hosted rollouts would, as long as calls are spelled in whole symbols.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from tokenizers import Tokenizer

from turnax.algos.trajectory import Host
from turnax.envs import text
from turnax.envs.declaration import ABSENT, Call, Environment
from turnax.envs.episode import BAD_ARGUMENTS, MALFORMED, Episode, advance, begin, judge
from turnax.experiments.models.tiny import ASSISTANT, END
from turnax.experiments.rollout.token_env import NOTHING, Outcome


class Symbols(NamedTuple):
    fields: Host  # [fields, values]
    tools: Host  # [tools]
    arguments: Host  # [tools, parameters, choices]
    assistant: Host  # []
    end: Host  # []


class SymbolView(struct.PyTreeNode):
    """The environment as compiled rollouts play it."""

    env: Environment = struct.field(pytree_node=False)
    symbols: Symbols

    def tasks(self, split: str) -> Any:
        return self.env.tasks[split]

    def begin(self, task: Any, seed: jax.Array) -> tuple[Episode, jax.Array]:
        episode, observation = begin(self.env, task, seed)
        return episode, observation_tokens(self.symbols, observation)

    def step(self, state: Episode, said: jax.Array) -> Outcome:
        state, observation, reward = advance(self.env, state, *parse_call(self.symbols, said))
        reply = observation_tokens(self.symbols, observation)
        return Outcome(state, reply, reward, state.terminated, state.turns >= self.env.max_turns)

    def judge(self, state: Episode) -> tuple[jax.Array, dict[str, jax.Array]]:
        return judge(self.env, state)


def symbol_view(env: Environment, tokenizer: Tokenizer) -> SymbolView:
    return SymbolView(env, read_symbols(env, tokenizer))


def read_symbols(env: Environment, tokenizer: Tokenizer) -> Symbols:
    def table(groups: Sequence[Sequence[str]], shape: tuple[int, int]) -> Host:
        ids = np.full(shape, NOTHING, np.int32)
        for row, group in zip(ids, groups, strict=False):
            row[: len(group)] = np.array([tokenizer.token_to_id(symbol) for symbol in group])
        return ids

    fields = text.field_symbols(env)
    choices = max((len(p.choices) for tool in env.tools for p in tool.parameters), default=1)
    arguments = [table(text.argument_symbols(t), (env.max_parameters, choices)) for t in env.tools]
    return Symbols(
        fields=table(fields, (len(fields), max(map(len, fields)))),
        tools=table([[text.tool_symbol(tool) for tool in env.tools]], (1, len(env.tools)))[0],
        arguments=np.stack(arguments),
        assistant=np.asarray(tokenizer.token_to_id(ASSISTANT), np.int32),
        end=np.asarray(tokenizer.token_to_id(END), np.int32),
    )


def observation_tokens(symbols: Symbols, observation: jax.Array) -> jax.Array:
    """The fields that are shown and then the agent's cue, with `NOTHING` for the other fields."""
    tokens = jnp.asarray(symbols.fields)[jnp.arange(len(observation)), observation]
    return jnp.append(jnp.where(observation == ABSENT, NOTHING, tokens), symbols.assistant)


def parse_call(symbols: Symbols, said: jax.Array) -> tuple[Call, jax.Array]:
    """The call in a turn's tokens, which `NOTHING` pads, and its error or `ABSENT`."""
    parameters = symbols.arguments.shape[1]
    said = jnp.pad(said, (0, parameters), constant_values=NOTHING)
    said = jnp.where(said == symbols.end, NOTHING, said)
    tool = (symbols.tools == said[0]).argmax()
    choices, given = jnp.asarray(symbols.arguments)[tool], said[1 : 1 + parameters]
    wanted = choices[:, 0] != NOTHING
    is_argument = jnp.isin(given, symbols.arguments) & (given != NOTHING)
    well_formed = (
        (symbols.tools[tool] == said[0])
        & ((said != NOTHING).sum() == 1 + wanted.sum())
        & is_argument.all(where=wanted)
    )
    matches = (choices == given[:, None]) & wanted[:, None]
    error = jnp.where(matches.any(-1).all(where=wanted), ABSENT, BAD_ARGUMENTS)
    return Call(tool, matches.argmax(-1)), jnp.where(well_formed, error, MALFORMED)
