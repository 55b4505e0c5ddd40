"""Text that has already been through a model's chat template: recognising it, and its tokens."""

import contextlib
import itertools

from turnax.envs.turns import THINK
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.control_tokens import MARK
from turnax.experiments.models.turn_format import reasoning_start, without_reasoning


class TemplatedText:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        encoding = chat.tokenizer.encode("a")
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        self._bos = [token for token, _ in itertools.takewhile(lambda pair: pair[1], pairs)]

        question, system = ({"role": role, "content": MARK} for role in ("user", "system"))
        texts = [chat.template.text([question], (), True)]
        self._cue = without_reasoning(texts[0].rpartition(MARK)[2]).strip()
        with contextlib.suppress(UserError):
            texts.append(chat.template.text([system, question], (), True))
        texts.append(chat.format().after_turn([question], True))
        self._specials = tuple(chat.special.values())
        words = (word for text in texts for word in self._first_word(text.partition(MARK)[0]))
        self._starts = (*self._specials, *words)

    def is_conversation(self, text: str) -> bool:
        """Whether it begins with one of the template's markers, and has its cue to answer."""
        return bool(self._cue) and text.lstrip().startswith(self._starts) and self._cue in text

    def begun_answer(self, text: str) -> str | None:
        """Returns what follows a prompt's last cue to answer, if it has the template's."""
        return text.rpartition(self._cue)[2] if self._cue and self._cue in text else None

    def encode(self, text: str, most: int) -> list[int]:
        return self._with_bos(self._chat.pieces.encode(self._chat.pieces.head(text, most)))

    def exchange(self, prompt: str, answer: str, most: int) -> tuple[list[int], list[int]]:
        """Returns the tokens of a prompt, and of a turn that goes on from it, with its end."""
        chat = self._chat
        if reasoning_start(prompt) and answer.lstrip().startswith(THINK):
            answer = answer.lstrip().removeprefix(THINK).lstrip("\n")
        read, said = chat.pieces.split(*(chat.pieces.head(x, most) for x in (prompt, answer)))
        end = next((i for i, token in enumerate(said) if token in chat.stop_ids), None)
        if end is None:
            return self._with_bos(read), [*said, chat.end_id]
        if chat.pieces.decode(x for x in said[end:] if x not in chat.stop_ids).strip():
            raise UserError("the answer to a templated prompt goes on after the end of its turn")
        return self._with_bos(read), said[: end + 1]

    def _with_bos(self, ids: list[int]) -> list[int]:
        """Adds the tokenizer's beginning-of-text token, unless the text has that already."""
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _first_word(self, text: str) -> list[str]:
        """Returns a marker that is not a special token, such as `[INST]`, if the text has one."""
        for special in self._specials:
            text = text.replace(special, " ")
        return [word for word in text.split()[:1] if not word.isalpha()]
