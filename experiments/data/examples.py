"""Conversations as tokens, and batches of them."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from turnax.envs.turns import parse_turn
from turnax.experiments.config.schema import OfflineConfig
from turnax.experiments.core.errors import UserError
from turnax.experiments.data.conversations import Conversation, Pair, Record, is_trained
from turnax.experiments.data.reading import Row, TextPrompt, read_rows, rows_to_train
from turnax.experiments.data.templated import are_templated, has_marker
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.model import Model
from turnax.experiments.models.templated_text import TemplatedText

_log = logging.getLogger(__name__)


class Example(NamedTuple):
    """It ends with its last trained token."""

    tokens: np.ndarray
    turn: np.ndarray  # trained turns count from 0; −1 elsewhere


def example(tokens: Sequence[int], turn: Sequence[int] | np.ndarray) -> Example:
    turns = np.asarray(turn, np.int32)
    end = np.flatnonzero(turns >= 0).max(initial=-1) + 1
    return Example(np.array(tokens[:end], np.int32), turns[:end].copy())


def encode(chat: Chat, conversation: Conversation, most: int | None = None) -> Example:
    """Returns the tokens that a rollout would have built, turn by turn.

    A message of far more than `most` tokens stays too long, and is not tokenised to its end.
    """
    tokens: list[int] = []
    turn: list[int] = []
    exchanges = chat.exchanges(conversation.messages, conversation.tools, most)
    for number, (context, said) in enumerate(exchanges):
        tokens += context + said
        turn += [-1] * len(context) + [number] * len(said)
    return example(tokens, turn)


class _TemplatedRows:
    """Finds and encodes the rows of a file whose prompts have been through the chat template."""

    def __init__(self, path: Path, chat: Chat, declared: bool | None) -> None:
        self._path = path
        self._text = TemplatedText(chat)
        self._declared = declared

    def prompt(self, row: Row) -> TextPrompt | None:
        """Returns a row's prompt if it is templated. Most files need no second pass to tell."""
        if (prompt := row.text_prompt) is None:
            return None
        may_be = (
            self._declared or has_marker(prompt.text) or self._text.is_conversation(prompt.text)
        )
        return prompt if may_be and self._is_file_templated else None

    def encode(self, prompt: TextPrompt, conversation: Conversation, most: int) -> Example:
        if prompt.added_keys:
            raise UserError(f"{prompt.added_keys[0]!r} cannot be added to a templated prompt")
        *earlier, answer = conversation.messages
        if not any(map(is_trained, conversation.messages)):
            return example([], [])
        if any(map(is_trained, earlier)) or answer.get("tool_calls"):
            raise UserError(
                "a templated prompt takes one answer, as text. For several turns or for "
                "tool_calls, give the prompt as messages."
            )
        read, said = self._text.exchange(prompt.text, answer["content"], most)
        return example(read + said, [-1] * len(read) + [0] * len(said))

    @functools.cached_property
    def _is_file_templated(self) -> bool:
        rows = read_rows(self._path)
        prompts = ((row.where, row.text_prompt.text) for row in rows if row.text_prompt)
        return are_templated(prompts, self._text.is_conversation, self._declared)


def read_examples(
    path: str,
    model: Model,
    config: OfflineConfig,
    *,
    pairs: bool,
    min_reward: float | None = None,
    may_train_on: Callable[[Record], bool] = lambda record: True,
    templated: bool | None = None,
) -> list[Example]:
    """A file's conversations, or both sides of each pair. Whatever is left out is reported.

    `templated` says whether its text prompts are, where the file is not to decide.
    """
    templated_rows = _TemplatedRows(Path(path), model.chat, templated)
    most = 2 * model.context_length
    limit = min(config.max_tokens or model.context_length, model.context_length)
    wanted = "pairs" if pairs else "trajectories"
    examples: list[Example] = []
    lose_reasoning = 0
    left_out: dict[str, list[int]] = {}
    for row in rows_to_train(Path(path)):
        record, where = row.record, row.where
        if isinstance(record, Pair) != pairs:
            raise UserError(f"{where}: this stage needs {wanted}, not {row.shape} rows")
        if row.is_labelled_false:
            left_out.setdefault("that are labelled false", []).append(row.line)
            continue
        if min_reward is not None and isinstance(record, Conversation):
            if record.reward is None:
                raise UserError(f"{where}, reward: it is missing, and sft.min_reward needs it")
            if record.reward < min_reward:
                left_out.setdefault(f"with a reward below {min_reward}", []).append(row.line)
                continue
        if not may_train_on(record):
            left_out.setdefault("of held-out tasks", []).append(row.line)
            continue
        conversations = record.sides() if isinstance(record, Pair) else [record]
        prompt = templated_rows.prompt(row)
        try:
            if prompt:
                sides = [templated_rows.encode(prompt, c, most) for c in conversations]
            else:
                sides = [encode(model.chat, c, most) for c in conversations]
                lose_reasoning += any(_loses_reasoning(model.chat, c) for c in conversations)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        longest = max(len(side.tokens) for side in sides)
        if longest > limit and config.overlong == "error":
            more = " or more" * (longest > most)  # if it was not read whole
            raise UserError(
                f"{where}: the row takes {longest} tokens{more}, and the limit is {limit}. "
                "Set the stage's overlong=skip to leave such rows out."
            )
        if 0 < longest <= limit:
            examples += sides
        else:
            reason = f"longer than {limit} tokens" if longest else "with no turn to train"
            left_out.setdefault(reason, []).append(row.line)
    for reason, lines in left_out.items():
        _log.warning(
            "%s: left out %d rows %s, the first on line %d", path, len(lines), reason, lines[0]
        )
    if lose_reasoning:
        _log.warning(
            "%s: %d rows are trained without their reasoning, which the chat template switches off",
            path,
            lose_reasoning,
        )
    if not examples:
        raise UserError(f"{path} has no row left to train on")
    return examples


def _loses_reasoning(chat: Chat, conversation: Conversation) -> bool:
    messages = conversation.messages
    return any(
        chat.format(conversation.tools, messages[:i]).disables_reasoning
        for i, message in enumerate(messages)
        if is_trained(message) and parse_turn(message["content"]).reasoning
    )


def checksum(examples: Iterable[Example]) -> int:
    total = 0
    for tokens, turn in examples:
        total = zlib.crc32(tokens.tobytes() + turn.tobytes(), total)
    return total


def common_start(sequences: Sequence[np.ndarray], most: int) -> np.ndarray:
    """The tokens that all start with, up to `most` of them."""
    first = sequences[0]
    for tokens in sequences:
        most = np.flatnonzero(tokens[:most] != first[:most]).min(initial=most)
    return first[:most]


class Dataset:
    """Examples of any lengths. What all start with is the prefix, which a batch computes once."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples
        most = min(int(np.argmax(turn >= 0)) for _, turn in examples) - 1  # leaves some context
        self.prefix = common_start([tokens for tokens, _ in examples], most)
        self.most_turns = max(int(turn[-1]) for _, turn in examples) + 1
        longest = max(len(tokens) for tokens, _ in examples) - len(self.prefix)
        self._width = -(-longest // 32) * 32  # so that similar datasets share what they compile

    def __len__(self) -> int:
        return len(self._examples)

    def arrays(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens after the prefix and their turns, `[rows, T]` each."""
        tokens = np.zeros((len(index), self._width), np.int32)
        turn = tokens - 1
        for row, i in enumerate(index):
            for padded, values in zip((tokens, turn), self._examples[i], strict=True):
                padded[row, : len(values) - len(self.prefix)] = values[len(self.prefix) :]
        return tokens, turn
