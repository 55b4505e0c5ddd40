"""A dataset's prompts that have already been through a chat template."""

import itertools
import logging
from collections.abc import Callable

from turnax.experiments.core.errors import UserError
from turnax.experiments.data.templated import are_templated
from turnax.experiments.data.turn_markers import readings
from turnax.experiments.tasks.datasets.dataset import PromptDataset

_log = logging.getLogger(__name__)


def templated_splits(dataset: PromptDataset, is_conversation: Callable[[str], bool]) -> list[str]:
    """Returns the splits whose text prompts the policy reads as they are."""
    options, splits = dataset.options, []
    files = [[split] for split in dataset.tasks] if options.eval_tasks else [list(dataset.tasks)]
    for own in files:
        rows = [row for split in own for row in dataset.tasks[split] if isinstance(row.prompt, str)]
        prompts = [(row.where, str(row.prompt)) for row in rows]
        if not (prompts and are_templated(prompts, is_conversation, options.templated)):
            continue
        splits += own
        if not (options.task_key or readings(prompts[0][1], is_declared=bool(options.templated))):
            _log.warning(
                "warning: %s: turnax cannot find the question in this templated prompt, so rows "
                "are one task only if their whole text is the same. Set env.task_key to name a "
                "column that identifies the task.",
                prompts[0][0],
            )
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
