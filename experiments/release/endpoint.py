"""A model behind an OpenAI-compatible endpoint, as a candidate.

It has the limits of a local model, counted in the endpoint's own tokens.
A request that fails after its retries is an infrastructure fault, so its episode is left out and
never scored 0.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence

import numpy as np

from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.data.conversations import Conversation, is_trained
from turnax.experiments.errors import describe
from turnax.experiments.models.endpoint import Client, TooLongError
from turnax.experiments.release.candidate import Candidate, play_in_text
from turnax.experiments.rollout.dialogue import TURN_TOKENS, text_limits
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.text_episode import TextEpisode

_CHARACTERS_PER_TOKEN = 4  # in English, roughly

_log = logging.getLogger(__name__)


class Endpoint(Candidate):
    def __init__(self, client: Client, rollout: RolloutConfig) -> None:
        self._client, self._turn_tokens = client, rollout.turn_tokens or TURN_TOKENS

    def play(self, env: TaskEnv, request: Request, rollout: RolloutConfig) -> Sequence[TextEpisode]:
        limits = text_limits(env, rollout)
        limit = f"rollout.max_tokens ({limits.max_tokens})"

        @functools.cache
        def warn_of_no_usage() -> None:
            message = (
                "warning: the endpoint reports no usage, so %s is counted in characters, %d each"
            )
            _log.warning(message, limit, _CHARACTERS_PER_TOKEN)

        @functools.cache
        def prefix() -> float:
            """The tokens of the system prompt and the tools, which `max_tokens` leaves out."""
            reply = self._client.ask(env.messages(["."]), env.tools, request.temperature, 1)
            return reply.input_tokens - 2  # the full stop, and the cue to answer

        def take_turn(episode: TextEpisode, rng: np.random.Generator) -> None:
            ask = functools.partial(
                self._client.ask, env.messages(episode.texts), env.tools, request.temperature
            )
            try:
                # Only a reply tells how long its context was. So one that had too much room is
                # dropped, and asked for again with the room that a local model would have had.
                reply = ask(limits.turn_tokens)
                if math.isnan(reply.input_tokens):
                    warn_of_no_usage()
                    if sum(map(len, episode.texts)) >= _CHARACTERS_PER_TOKEN * limits.max_tokens:
                        return episode.run_out_of_tokens(limit)
                elif reply.input_tokens + reply.output_tokens > limits.max_tokens:
                    room = int(limits.max_tokens + prefix() - reply.input_tokens)
                    if room < 1:
                        return episode.run_out_of_tokens(limit)
                    reply = ask(room) if room < reply.output_tokens else reply
            except TooLongError:
                return episode.run_out_of_tokens("the endpoint's context, or rollout.max_tokens")
            except ConnectionError as error:
                return episode.lose(describe(error))
            return episode.say(*reply)

        return play_in_text(env, request, rollout, take_turn, self._client.config.parallel)

    def respond(self, conversations: Sequence[Conversation]) -> list[list[str | None]]:
        def in_place_of(asked: tuple[Conversation, int]) -> str | None:
            history, tools = asked[0].messages[: asked[1]], asked[0].tools
            with contextlib.suppress(TooLongError, ConnectionError):
                return self._client.ask(history, tools, 0.0, self._turn_tokens).text
            return None

        turns = [[(c, i) for i, m in enumerate(c.messages) if is_trained(m)] for c in conversations]
        said = iter(self._client.each(in_place_of, [turn for own in turns for turn in own]))
        return [[next(said) for _ in own] for own in turns]
