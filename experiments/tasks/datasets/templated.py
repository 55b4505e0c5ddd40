"""Decides which of a dataset's text prompts have already been through a chat template.

Such a prompt's markers become control tokens. So no row can make that decision for itself: it takes
`env.templated`, or a file whose every text prompt is a conversation in the policy's own template.
"""

import itertools
import logging
import re
from collections.abc import Callable, Sequence

from turnax.experiments.core.errors import UserError
from turnax.experiments.tasks.datasets.dataset import PromptDataset
from turnax.experiments.tasks.datasets.rows import Row

# How the templates of well-known models begin.
_MARKER = re.compile(r"\s*(?:<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\])")

_log = logging.getLogger(__name__)


def templated_splits(dataset: PromptDataset, is_conversation: Callable[[str], bool]) -> list[str]:
    """Returns the splits whose text prompts the policy reads as they are."""
    options, splits = dataset.options, []
    files = [[split] for split in dataset.tasks] if options.eval_tasks else [list(dataset.tasks)]
    for own in files:
        rows = [row for split in own for row in dataset.tasks[split] if isinstance(row.prompt, str)]
        is_templated = options.templated
        if rows and is_templated is None:
            is_templated = _all_templated(rows, is_conversation)
        if rows and is_templated:
            splits += own
    if splits and options.system_prompt:
        raise UserError("env.system_prompt cannot be added to prompts that are already templated")
    return splits


def check_only_messages(dataset: PromptDataset) -> None:
    """An endpoint applies a template of its own, and always begins a new turn."""
    if templated_splits(dataset, lambda _: False):
        raise UserError("an endpoint cannot go on from templated prompts. Give them as messages.")
    for row in itertools.chain(*dataset.tasks.values()):
        if row.messages[-1]["role"] == "assistant":
            raise UserError(f"{row.where}: an endpoint cannot go on from the start of an answer")


def _all_templated(rows: Sequence[Row], is_conversation: Callable[[str], bool]) -> bool:
    found = [row for row in rows if is_conversation(str(row.prompt))]
    if len(found) == len(rows):
        return True
    if all(_MARKER.match(str(row.prompt)) for row in rows):
        other = next(row for row in rows if not is_conversation(str(row.prompt)))
        raise UserError(
            f"{other.where}: the prompts look templated, but not as this policy's are. Give them "
            "as messages, or set env.templated: true to go on from them as they are, or false to "
            "send each as a user's message."
        )
    if found:
        _log.warning(
            "warning: %d of %d text prompts look templated, as %s does. The others do not, so each "
            "is sent as a user's message. env.templated says which is meant.",
            len(found),
            len(rows),
            found[0].where,
        )
    return False
