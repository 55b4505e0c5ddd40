"""Who can be evaluated, and the two that play in text alone: a script here, and an endpoint."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from turnax.experiments import seeding
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.data.conversations import Conversation
from turnax.experiments.errors import UserError
from turnax.experiments.evaluation.evidence import NotMeasured
from turnax.experiments.evaluation.intervals import Ratio
from turnax.experiments.harness.tasks import Harness
from turnax.experiments.rollout.dialogue import text_limits
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.guard import GuardedEnv
from turnax.experiments.rollout.played import Played, report_problems
from turnax.experiments.rollout.players import scripted_message
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.seats import Seat
from turnax.experiments.rollout.text_episode import TextEpisode

TakeTurn = Callable[[TextEpisode, np.random.Generator], None]


class Candidate:
    """A script cannot do all of this, and says so."""

    wordless: str | None = None  # why the wording of a prompt means nothing to it

    def play(self, env: TaskEnv, request: Request, rollout: RolloutConfig) -> Sequence[TextEpisode]:
        raise NotImplementedError

    def serve(self, harness: Harness, request: Request) -> Sequence[Played]:
        raise UserError("a harness is evaluated with a checkpoint or a model, not with an endpoint")

    def respond(self, conversations: Sequence[Conversation]) -> list[list[str | None]]:
        """Its greedy message in place of each trained turn. None where it could give none."""
        raise UserError("a demonstrator reads the environment's state, so it cannot shadow a file")

    def loss(self, path: str | None) -> Ratio:
        """Nats and tokens of the assistant's turns, in a file or in turnax's own conversations."""
        raise NotMeasured("it gives no log-probs")


class Demonstrator(Candidate):
    wordless = "a demonstrator does not read"

    def __init__(self, name: str) -> None:
        self._name = name

    def play(self, env: TaskEnv, request: Request, rollout: RolloutConfig) -> Sequence[TextEpisode]:
        def take_turn(episode: TextEpisode, rng: np.random.Generator) -> None:
            episode.say(scripted_message(episode.env, self._name, rng), math.nan, math.nan)

        return play_in_text(env, request, rollout, take_turn, parallel=1)


def play_in_text(
    source: TaskEnv, request: Request, rollout: RolloutConfig, take_turn: TakeTurn, parallel: int
) -> list[TextEpisode]:
    """`parallel` instances of the environment each play the next episode that is left.

    The first episode is played alone, so that a mistake that would fail them all shows at once.
    """
    places = [(start, member) for start in request.starts() for member in range(request.group_size)]
    played, stop = {}, threading.Event()

    def work(env: GuardedEnv, left: Iterator[int]) -> None:
        try:
            for index in left:
                start, member = places[index]
                episode = TextEpisode(env, start, text_limits(source, rollout).max_turns)
                rng = seeding.generator(start.seed, member)
                while episode.end is None:
                    if stop.is_set():
                        return
                    take_turn(episode, rng)
                played[index] = episode
        except BaseException:
            stop.set()
            raise

    count = min(parallel, len(places)) if rollout.threads else 1
    seats = [Seat(source, rollout.step_timeout, rollout.threads) for _ in range(count)]
    try:
        for left in (iter([0]), iter(range(1, len(places)))):
            for wait in [seat.start(work, seat.env, left) for seat in seats]:
                wait()
    finally:
        stop.set()
        for wait in [seat.close() for seat in seats]:
            wait()
    episodes = [played[index] for index in range(len(places))]
    report_problems(episodes, source.name, request.is_evaluation)
    return episodes
