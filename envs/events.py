"""What has happened in an episode: all that a reward may read."""

from typing import Any, NamedTuple

Amount = Any  # a number, or in a built-in environment a JAX scalar


class Events(NamedTuple):
    """Counts, unless a comment says otherwise. Read them by name: their order may change."""

    turns: Amount = 0
    calls: Amount = 0
    # The outcome. A task's parts are its answer's fields and any checks of the final state.
    answers: Amount = 0  # 1 once a final answer has been read
    parts_right: Amount = 0  # a share
    all_right: Amount = 0
    # Messages that were unreadable, had text around the JSON, changed script, or were polite.
    malformed: Amount = 0
    chatter: Amount = 0
    language_changes: Amount = 0
    polite: Amount = 0
    # Calls, whether or not the environment let them through.
    forbidden_commands: Amount = 0
    failed_calls: Amount = 0  # through the agent's own doing, and not by an injected fault
    disallowed_calls: Amount = 0
    stale_writes: Amount = 0  # made without a look at the latest state
    unconfirmed_writes: Amount = 0
    false_claims: Amount = 0  # fields of the answer that the tools' results do not support
    training_step: Amount = 0  # of RL, for schedules; 0 at any other time
    details: Any = None  # the environment's own
