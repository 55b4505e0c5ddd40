"""A dataset's rows as an environment: a prompt, any tool calls, and then an answer."""

from typing import Any

from turnax.envs.kit.faults import Faults
from turnax.envs.kit.session import Rules, Session, ToolCall
from turnax.envs.kit.world import World
from turnax.envs.text_env import BaseEnv
from turnax.experiments.tasks.datasets.dataset import PromptDataset
from turnax.experiments.tasks.datasets.mcp_tools import McpSession
from turnax.experiments.tasks.datasets.tools import read_turn, result_message, result_text


class DatasetEnv(BaseEnv):
    """Its rewards and verdicts are blank until `PromptDataset.score` has seen the whole batch."""

    def __init__(self, dataset: PromptDataset) -> None:
        super().__init__()
        self._tasks = dataset.tasks
        self._interfaces = dataset.tools
        options, tools = dataset.options, dict(dataset.functions)
        self._servers: dict[str, McpSession] = {}  # by the names of their tools
        for server, interfaces in dataset.servers.items():
            session = McpSession(server, options.timeout)
            tools |= session.tools(interfaces)
            self._servers |= {interface.name: session for interface in interfaces}
        self.num_tasks, self.num_eval_tasks = len(self._tasks["train"]), len(self._tasks["eval"])
        self.system_prompt = dataset.system_prompt
        self.tools = [tool.interface.schema for tool in tools.values()]
        self.max_turns, self.has_success = options.max_turns if tools else 1, bool(options.success)
        limits = options.timeout, options.max_output
        self._rules = Rules(tools, tools, lambda *_: True, (), Faults(), *limits)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        split, task, seed = self.choose(seed, options)
        self.close()
        self._session = Session(self._rules, World(None, {}), seed)
        return self._tasks[split][task].question, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """A turn that calls no tool is the answer."""
        calls = read_turn(action, self._interfaces).calls
        results = [self._call(call.name, call.arguments) for call in calls]
        if not calls:
            self.close()
        made = self._session.calls
        metrics = {"calls": len(made), "failed_calls": sum(bool(call.error) for call in made)}
        info: dict[str, Any] = {"metrics": metrics} if self.tools else {}
        info |= {"success": False} if self.has_success else {}
        info["tool_results"] = list(map(_as_the_policy_reads_it, results))
        info["tool_messages"] = list(map(result_message, results))
        return "\n".join(map(result_text, results)), 0.0, not calls, False, info

    def close(self) -> None:
        """Ends the episode's sessions with MCP servers."""
        for session in self._servers.values():
            session.close()

    def _call(self, name: str, arguments: Any) -> ToolCall:
        if server := self._servers.get(name):
            server.open()
        result = self._session.call(name, arguments)
        if server and server.lost:  # the trainer finds out whether the call or an outage did that
            raise ConnectionError(f"the MCP server has gone: {server.lost}")
        return result


def _as_the_policy_reads_it(call: ToolCall) -> dict[str, Any]:
    return {"role": "tool", "name": call.name, "content": result_text(call)}
