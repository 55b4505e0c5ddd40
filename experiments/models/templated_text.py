"""Text that has already been through a model's chat template: recognising it, and its tokens."""

import contextlib
import itertools

from turnax.experiments.core.errors import UserError
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.control_tokens import MARK
from turnax.experiments.models.turn_format import without_reasoning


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

    def encode(self, text: str, most: int) -> list[int]:
        """It gets the tokenizer's beginning-of-text token, unless it has that already."""
        ids = self._chat.pieces.encode(self._chat.pieces.head(text, most))
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _first_word(self, text: str) -> list[str]:
        """Returns a marker that is not a special token, such as `[INST]`, if the text has one."""
        for special in self._specials:
            text = text.replace(special, " ")
        return [word for word in text.split()[:1] if not word.isalpha()]
