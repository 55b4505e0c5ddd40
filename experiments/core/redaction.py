"""Keeps keys and passwords out of whatever is stored, shown or sent to a tracker.

Nothing here may be applied to what a policy reads, since what is secret is partly a guess.
"""

import functools
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from typing import Any

HIDDEN = "<secret>"  # in place of a secret in a config
REDACTED = "[key]"  # in place of one in any other text
SHORTEST_KEY = 12  # characters of a key that could not be guessed
_SHORTEST_PASSWORD = 6  # characters. Anything shorter also occurs in ordinary text

Names = tuple[str, ...]  # the keys above a value, or the flag before it

_ISSUERS = (
    "api|access|secret|private|auth|session|refresh|client|signing|license|bot"
    "|hf|github|gitlab|slack|openai|anthropic|wandb|aws"
)
# Whatever stands under one of these is a secret.
_CREDENTIAL_NAME = re.compile(
    rf"""
      passw(or)?ds?(_|\d|$)
    | (^|_)(pwd|passphrase|credentials?|authorization|bearer|webhooks?)(_|\d|$)
    | (api|access|secret|private)_?(keys?|token)(_|\d|$)
    | (^|_)({_ISSUERS})_(key|token|secret)(_|\d|$)
    | (^|_)(key|token|secret)_({_ISSUERS})(_|\d|$)
    | _(pass|secrets?)(_?\d+)?$
    """,
    re.VERBOSE,
)
# Under one of these, words are an ordinary option, as in `submit_token: FINAL_ANSWER`.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(secrets?|pass|auth|cookie|key|token)(_|\d|$)")
_KEY_NAME = re.compile(r"(^|_)(secrets?|pass|auth|cookie|key|token)(_?\d+)?$")
# Keys of tables, tokens of text, and facts about a secret.
_HARMLESS_NAME = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|mask|stop|start|end|answer|label|prompt|question|input|output"
    r"|text|id|task|sort|group|primary|reward|target)_(key|token)$"
    r"|_(variable|var|env|file|path|dir|name|column|field|length|limit|budget|type|mode)$"
)
_SECRET_TEXT = re.compile(
    r"""
      ://[^/@:\s]*:(?P<password>(?!\d+/)[^$/\s]\S*)@
    | ://(?P<login>[\w-]{16,})@
    | ://(?:hooks\.|[^\s"']*?webhook)[^/\s"']*/(?P<webhook>[^$\s"']{12,})(?![^\s"'])
    | (?i:key|token|secret|signature|sig)=(?P<parameter>[^$&\s][^&;\s]{7,})
    | (?i:passw(?:or)?d|\bpwd|\bpass)=(?P<assigned>[^$&;\s][^&;\s]*)
    | (?i:api_?key|token|secret|passw(?:or)?d)"\s*:\s*"(?P<in_json>[^"$][^"]{7,})"
    | (?i:bearer|authorization:\ \w+|api-key:)\ (?P<bearer>[\w.~+/=-]{8,})
    | (?<![\w/.-])(?P<key>(?:sk-|hf_|gh[pos]_|github_pat_|xox[bp]-|AKIA|AIza)[\w-]{16,})(?![\w/.-])
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|\d{1,2}|[^\x00-\x7f]+")
# No path, and with a long stretch that mixes letters and digits.
_RANDOM = re.compile(r"(?![/.~])\S*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}\S*")


def redacted(text: str, keys: Iterable[str]) -> str:
    """Returns the text with `REDACTED` in place of each of these keys."""
    for spelling in _spellings(keys):
        text = text.replace(spelling, REDACTED)
    return text


def redacted_data(value: Any, keys: Sequence[str]) -> Any:
    """Applies `redacted` to every text in plain data."""
    if not keys:
        return value
    if isinstance(value, dict):
        return {redacted_data(name, keys): redacted_data(x, keys) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_data(item, keys) for item in value]
    return redacted(value, keys) if isinstance(value, str) else value


def redacted_pieces(pieces: Sequence[str], keys: Sequence[str]) -> list[str]:
    """Redacts a text that is cut into pieces. The piece in which a key starts gets `REDACTED`."""
    whole = "".join(pieces)
    shown = list(whole)
    for spelling in reversed(_spellings(keys)):
        for match in re.finditer(re.escape(spelling), whole):
            shown[match.start() : match.end()] = [REDACTED, *[""] * (len(spelling) - 1)]
    characters = iter(shown)
    return ["".join(next(characters) for _ in piece) for piece in pieces]


def around_keys(texts: Iterable[str], keys: Sequence[str]) -> list[str]:
    """Returns the parts of these texts that lie before, between and after the keys."""
    parts = list(texts)
    for spelling in _spellings(keys):
        parts = [part for text in parts for part in text.split(spelling)]
    return parts


def masked(value: Any, names: Names = ()) -> Any:
    """Returns plain data with `HIDDEN` for each secret, which is known by its name or its shape."""

    def mask(leaf: Any, names: Names) -> Any:
        if is_secret(leaf, names):
            return HIDDEN
        return _SECRET_TEXT.sub(_hide_match, leaf) if isinstance(leaf, str) else leaf

    return map_leaves(mask, value, names)


def secrets_in(value: Any) -> list[str]:
    """Returns what `masked` would hide, and any key in `value` that an environment variable holds.

    The second kind is how a secret is known under an innocent name, as in `database: ${DB}`.
    """
    found: list[str] = []
    held = [
        x for name, x in os.environ.items() if is_credential(x, (name,)) or _RANDOM.fullmatch(x)
    ]

    def note(leaf: Any, names: Names) -> None:
        if is_secret(leaf, names):
            found.append(str(leaf))
        if isinstance(leaf, str):
            found.extend(filter(None, map(_secret_of, _SECRET_TEXT.finditer(leaf))))
            found.extend(secret for secret in held if secret in leaf and _is_distinctive(secret))

    map_leaves(note, value)
    return found


def is_secret(leaf: Any, names: Names) -> bool:
    """Says whether a whole value is taken for a secret. A reference to a variable is none."""
    if type(leaf) is int:
        return leaf >= 1000 and _has_name(_CREDENTIAL_NAME, names)  # and not `max_passwords: 3`
    if not (isinstance(leaf, str) and leaf) or re.fullmatch(r"(\w+ )?\$\{\w+(:text)?\}", leaf):
        return False
    if _has_name(_CREDENTIAL_NAME, names):
        return True
    return _has_name(_AMBIGUOUS_NAME, names) and not _is_ordinary(leaf)


def is_credential(text: str, names: Names) -> bool:
    """Says whether a value is a key or a password beyond reasonable doubt."""
    names = tuple(name for name in names if name != "PWD")  # the shell's working directory
    is_long_key = _has_name(_AMBIGUOUS_NAME, names) and _RANDOM.fullmatch(text) is not None
    return _has_name(_CREDENTIAL_NAME, names) or is_long_key


def is_key(text: str, names: Names) -> bool:
    """Says whether a value is a key even if it is all digits: `token` is, and `token_count` not."""
    return is_credential(text, names) or (_has_name(_KEY_NAME, names) and is_secret(text, names))


def has_secret_name(names: Names) -> bool:
    """Says whether any value under these names could be taken for a secret because of them."""
    return _has_name(_CREDENTIAL_NAME, names) or _has_name(_AMBIGUOUS_NAME, names)


def is_words(text: str) -> bool:
    """Says whether a text is made of words, as a placeholder such as `your-api-key` is."""
    return all(map(_WORD.fullmatch, _words(text)))


def map_leaves(change: Callable[[Any, Names], Any], value: Any, names: Names = ()) -> Any:
    """Returns plain data with `change(leaf, its names)` in place of each leaf."""
    if isinstance(value, dict):
        return {name: map_leaves(change, x, (*names, str(name))) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [
            map_leaves(change, item, (*names, *_flag_names(str(before), str(item))))
            for before, item in zip(["", *value], value, strict=False)
        ]
    return change(value, names)


def _flag_names(before: str, word: str) -> Names:
    if before in ("-u", "--user") and ":" in word:  # as curl takes a login
        return ("password",)
    return (before,) if re.fullmatch(r"--[\w-]+", before) and not word.startswith("--") else ()


def _has_name(pattern: re.Pattern[str], names: Names) -> bool:
    parts = ".".join(names).split(".")
    spelt = (re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", part).lower().strip("_") for part in parts)
    return any(pattern.search(name) and not _HARMLESS_NAME.search(name) for name in spelt)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def _is_ordinary(text: str) -> bool:
    """A few words or a sentence are ordinary, but a long chain of words is a passphrase."""
    return is_words(text) and (len(_words(text)) <= 3 or " " in text)


def _is_distinctive(key: str) -> bool:
    """A short word may be a placeholder, and replacing it would garble ordinary text."""
    return len(key) >= SHORTEST_KEY or (len(key) >= _SHORTEST_PASSWORD and not is_words(key))


def _spellings(keys: Iterable[str]) -> list[str]:
    """Returns every spelling of each key. Longer ones, which may hold others, lead."""
    spellings = {text for key in filter(_is_distinctive, keys) for text in _spellings_of(key)}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


@functools.lru_cache(256)
def _spellings_of(key: str) -> frozenset[str]:
    """Returns a key as it is, in a URL, and quoted up to twice, as in the `repr` of some JSON."""
    in_url = {
        quote(key, safe=safe, errors="replace")
        for quote in (urllib.parse.quote, urllib.parse.quote_plus)
        for safe in ("", "/")
    }
    once = _quoted(key)
    twice = {again for text in once for again in _quoted(text)}
    return frozenset({key, *in_url, *once, *twice})


def _quoted(text: str) -> set[str]:
    """Returns what a text becomes between the quotes of JSON or of Python's `repr`."""
    in_json = {json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)}
    # `repr` escapes a single quote only if there is also a double one, which may lie outside a key.
    longer = text + '"'
    as_bytes = longer.encode(errors="replace")
    in_repr = {repr(longer)[1:-2], ascii(longer)[1:-2], repr(as_bytes)[2:-2]}
    with_slashes = {own.replace("/", r"\/") for own in in_json}
    with_bare_quotes = {own.replace(r"\'", "'") for own in in_repr}
    return in_json | in_repr | with_slashes | with_bare_quotes


def _secret_of(match: re.Match[str]) -> str | None:
    kind = str(match.lastgroup)
    text = match[kind]
    is_ambiguous = kind == "parameter" and not re.search(r"(?i)api.?key=", match.string)
    return None if is_ambiguous and _is_ordinary(text) else text


def _hide_match(match: re.Match[str]) -> str:
    if _secret_of(match) is None:
        return match[0]
    start, end = match.span(str(match.lastgroup))
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]
