"""The tools of an MCP server, through the protocol's own SDK."""

import contextlib
import functools
import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

from turnax.envs.kit.tools import Interface, Tool, interface_of
from turnax.envs.text_env import InfrastructureError
from turnax.experiments.config.paths import MCP, TOOLS_KEY, split_command
from turnax.experiments.core.addresses import checked_url
from turnax.experiments.core.errors import UserError, describe, needing_extra
from turnax.experiments.core.redaction import redacted, secrets_in

_STARTING = threading.Semaphore(os.cpu_count() or 1)  # more at once would only time out together
_LEAST_SECONDS_TO_START = 30.0
_SHOWN = 500  # characters of a server's error output


class McpSession:
    """One session with a server, which begins on first use. A command gets a process of its own."""

    def __init__(self, server: str, timeout: float) -> None:
        """`server` is as in `env.tools`, and `timeout` is for one call."""
        self._server = server.removeprefix(MCP).strip()
        self._timeout = timeout
        self._resources = contextlib.ExitStack()
        self._client: Any = None
        self.lost: str | None = None  # why, if the server has gone

    def open(self) -> None:
        """Connects, unless it has done so. A failure is an `InfrastructureError`."""
        if self._client is not None:
            return
        with needing_extra("mcp", "an MCP server in env.tools"):
            import mcp
            from anyio.from_thread import start_blocking_portal

        with _STARTING, contextlib.ExitStack() as resources:
            errors = resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            seconds = max(self._timeout, _LEAST_SECONDS_TO_START)
            client = mcp.Client(self._transport(errors), read_timeout_seconds=seconds)
            self._portal = resources.enter_context(start_blocking_portal())
            try:
                connected = resources.enter_context(self._portal.wrap_async_context_manager(client))
            except Exception as error:  # the SDK and each of its transports have their own kinds
                errors.seek(0)
                secrets = secrets_in(split_command(self._server, TOOLS_KEY))
                said = redacted(errors.read(), secrets)[-_SHOWN:]
                why = f"{redacted(describe(_first_cause(error)), secrets)}\n{said}".strip()
                raise InfrastructureError(f"the MCP server did not start: {why}") from None
            self._client, self._resources = connected, resources.pop_all()

    def close(self) -> None:
        """The next use begins a new session."""
        self._client = self.lost = None
        with contextlib.suppress(Exception):  # a server that has gone says so again here
            self._resources.close()

    def interfaces(self) -> Iterator[Interface]:
        self.open()
        cursor = None
        while True:
            page = self._portal.call(functools.partial(self._client.list_tools, cursor=cursor))
            for own in page.tools:
                schema = {"name": own.name, "description": own.description or ""}
                yield interface_of(schema | {"parameters": own.input_schema})
            if not (cursor := page.next_cursor):
                return

    def tools(self, interfaces: Sequence[Interface]) -> dict[str, Tool]:
        """Makes tools whose calls go to this session."""
        return {
            x.name: Tool(x, functools.partial(self._call, x.name), "write", {}) for x in interfaces
        }

    def _call(self, name: str, /, **arguments: Any) -> str:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        try:
            # Later than the caller's own time-out, which is the one that is reported.
            result = self._portal.call(self._client.call_tool, name, arguments, self._timeout + 1)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self.lost = describe(error)
            raise
        except MCPError as error:
            raise ValueError(str(error)) from None
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise ValueError(text)
        if not result.content and result.structured_content is not None:
            return json.dumps(result.structured_content, ensure_ascii=False)
        return text

    def _transport(self, errors: IO[str]) -> Any:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        if self._server.startswith(("http://", "https://")):
            checked_url(self._server, "an MCP server's address")
            return self._server
        if not (words := split_command(self._server, TOOLS_KEY)):
            raise UserError(f"env.tools: {MCP} must be followed by a command or a URL")
        return stdio_client(StdioServerParameters(command=words[0], args=words[1:]), errors)


def list_tools(server: str, timeout: float) -> list[Interface]:
    """Asks a server what it offers, in a session that no episode uses."""
    with contextlib.closing(McpSession(server, timeout)) as session:
        try:
            interfaces = list(session.interfaces())
        except UserError:
            raise
        except Exception as error:
            why = str(error) if isinstance(error, InfrastructureError) else describe(error)
            raise UserError(f"env.tools: {why}") from None
    if not interfaces:
        raise UserError("env.tools: the MCP server offers no tools")
    return interfaces


def _text_of(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type}, which cannot be shown]" if text is None else str(text)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
