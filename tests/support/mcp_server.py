"""An MCP server with a counter. With a port as its argument, it listens on loopback."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("counter")
state = {"total": 0}


@server.tool()
def add(amount: int) -> str:
    """Adds to the counter."""
    if amount < 0:
        raise ToolError("it only goes up")
    state["total"] += amount
    return f"total {state['total']}"


@server.tool()
def process(crash: bool = False) -> int:
    """Says which process this is."""
    if crash:
        os._exit(1)
    return os.getpid()


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
