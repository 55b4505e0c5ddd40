"""Decides whether a file's text prompts have already been through a chat template.

Such a prompt's markers become control tokens. So no row can make that decision for itself: it takes
`env.templated`, or a file whose every text prompt is a conversation in the policy's own template.
"""

import logging
import re
from collections.abc import Callable, Iterable

from turnax.experiments.core.errors import UserError

# How the templates of well-known models begin.
_MARKER = re.compile(r"\s*(?:<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\])")

_log = logging.getLogger(__name__)


def has_marker(prompt: str) -> bool:
    """Whether a prompt begins as it would in the template of a well-known model."""
    return bool(_MARKER.match(prompt))


def are_templated(
    prompts: Iterable[tuple[str, str]],
    is_conversation: Callable[[str], bool],
    declared: bool | None,
) -> bool:
    """Takes each of a file's text prompts after its place. `declared` is `env.templated`."""
    if declared is not None:
        return declared
    found, others, all_have_markers = [], [], True
    for where, prompt in prompts:
        if is_conversation(prompt):
            found.append(where)
        else:
            others.append(where)
        all_have_markers &= has_marker(prompt)
    if not others:
        return True
    if all_have_markers:
        raise UserError(
            f"{others[0]}: the prompts look templated, but not as this policy's are. Give them as "
            "messages. With a dataset, you may instead set env.templated: true to go on from them "
            "as they are, or false to send each as a user's message."
        )
    if found:
        _log.warning(
            "warning: %d of %d text prompts look templated, as %s does. The others do not, so each "
            "is sent as a user's message. env.templated says which is meant.",
            len(found),
            len(found) + len(others),
            found[0],
        )
    return False
