"""Network addresses that users give."""

import contextlib
import ipaddress
from urllib.parse import urlsplit

from turnax.experiments.core.errors import UserError

_PROVIDER_KEYS = {"api.openai.com": "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost"


def is_loopback_url(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def checked_url(url: str, what: str) -> str:
    """Without its last slash. The message does not repeat it, since it may hold a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = not (parts.query or parts.fragment or "@" in parts.netloc or parts.port == 0)
        if parts.scheme in ("http", "https") and parts.hostname and is_plain:
            return url.rstrip("/")
    raise UserError(f"{what} must be http://HOST:PORT/PATH or https://..., with no login or query")


def key_variable_of(url: str) -> str | None:
    """The variable that holds the key of the provider at this address, if it is a provider's."""
    parts = urlsplit(url)
    return _PROVIDER_KEYS.get(parts.netloc.lower()) if parts.scheme == "https" else None
