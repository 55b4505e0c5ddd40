"""Runs the server with uvicorn, on a thread of its own."""

import asyncio
import os
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvicorn

from turnax.experiments.core.addresses import is_loopback
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.redaction import SHORTEST_KEY
from turnax.experiments.serving.app import Server

T = TypeVar("T")


def server_key(host: str, variable: str) -> str | None:
    key = os.environ.get(variable, "").strip() or None
    if key is None and not is_loopback(host):
        raise UserError(f"listening on {host or 'every address'} needs a key: set ${variable}")
    if key and not (len(key) >= SHORTEST_KEY and key.isascii() and len(key.split()) == 1):
        raise UserError(
            f"${variable} must be {SHORTEST_KEY} or more ASCII characters, with no space"
        )
    return key


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None


class Listener:
    def __init__(self, server: Server, listening: socket.socket) -> None:
        host, port = listening.getsockname()[:2]
        # Or a response's body would wait 40 ms for its headers to be acknowledged.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{port}"
        config = uvicorn.Config(
            server.app(),
            log_config=None,
            log_level="critical",
            access_log=False,  # a URL holds an episode's id
            lifespan="off",
            timeout_keep_alive=120,  # longer than clients keep a connection, or they race its close
            timeout_graceful_shutdown=1,
        )
        self._uvicorn, self._backend = uvicorn.Server(config), server.backend
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, args=(listening,), daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """On the server's loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    def _serve(self, listening: socket.socket) -> None:
        with listening, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([listening]))
            runner.run(self._backend.close())
