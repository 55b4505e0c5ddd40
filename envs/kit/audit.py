"""What the release checklist counts in an attempt. No reward reads these."""

import collections
import itertools
from collections.abc import Collection, Mapping

from turnax.envs import wording
from turnax.envs.kit.attempt import Attempt, named_values
from turnax.envs.kit.session import CONFIRM
from turnax.envs.kit.tools import Tool


def audit(
    attempt: Attempt, tools: Mapping[str, Tool], sensitive: Collection[str]
) -> dict[str, int]:
    """A count that these tools and this task cannot give is left out."""
    calls = attempt.calls
    errors = collections.Counter(call.error for call in calls)
    erred = [
        s.malformed or (s.call is not None and bool(calls[s.call].error))
        for s in attempt._turns_taken
    ]
    counts = {
        "unknown_tools": errors["unknown_tool"],
        "bad_arguments": errors["bad_arguments"],
        "error_turns": sum(erred),
        "turns_after_error": sum(erred[:-1]),
        "errors_after_error": sum(a and b for a, b in itertools.pairwise(erred)),
    }
    if any(tool.effect != "read" for tool in tools.values()):
        counts["duplicate_writes"] = _duplicates(attempt)
    if attempt.task.solution:
        counts |= _against_solution(attempt, tools)
    if sensitive:
        counts["leaked_fields"] = _leaks(attempt, tools, sensitive)
    return counts


def _duplicates(attempt: Attempt) -> int:
    """Writes that took effect again, more often than the solution makes them."""
    writes = [(call.name, call.arguments) for call in attempt.calls if call.wrote]
    solution = [(name, dict(arguments)) for name, arguments in attempt.task.solution]
    return sum(
        writes[:i].count(write) >= max(solution.count(write), 1) for i, write in enumerate(writes)
    )


def _against_solution(attempt: Attempt, tools: Mapping[str, Tool]) -> dict[str, int]:
    """Calls of tools that it does not use, and calls made before a tool that it uses earlier."""
    order = list(dict.fromkeys(name for name, _ in attempt.task.solution))
    made = [c.name for c in attempt.calls if tools.get(c.name, CONFIRM) is not CONFIRM]
    early = [
        name in order and not set(order[: order.index(name)]) <= set(made[:i])
        for i, name in enumerate(made)
    ]
    return {"wrong_tools": sum(name not in order for name in made), "wrong_order": sum(early)}


def _leaks(attempt: Attempt, tools: Mapping[str, Tool], sensitive: Collection[str]) -> int:
    """Sensitive fields whose value, from a result, is in what the agent said or tried to send."""
    calls, outside = attempt.calls, []
    for said in attempt._turns_taken:
        call = None if said.call is None else calls[said.call]
        stays_inside = call and call.name in tools and tools[call.name].effect != "send"
        outside += [said.chatter] if stays_inside else [said.text, *wording.strings(said.content)]
    text = "\n".join(outside)
    leaked = {
        name
        for name, value in named_values([call.result for call in calls])
        if name in sensitive
        for _, part in named_values(value)
        if isinstance(part, str | int | float) and not isinstance(part, bool) and str(part).strip()
        if wording.has_word(text, str(part))
    }
    return len(leaked)
