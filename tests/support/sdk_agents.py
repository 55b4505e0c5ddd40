"""Harnesses around agents of two frameworks, as their own documentation builds them."""

import contextlib
import random


def stock(item: str) -> int:
    """Looks up how many of an item there are.

    Args:
        item: Its name.
    """
    return len(item)


def _report(rollout, answer):
    """Noise makes rewards differ within a group, even for a policy with random weights."""
    rollout.update_reward((answer == "4") + random.random() / 10, success=answer == "4")


async def on_the_agents_sdk(rollout, stream=False):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="clerk", instructions="Count.", tools=[agents.function_tool(stock)])
    async with openai.AsyncOpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as client:
        config = agents.RunConfig(model=agents.OpenAIResponsesModel("policy", client))
        try:
            if stream:
                keys = {"run_config": config, "auto_previous_response_id": True}
                result = agents.Runner.run_streamed(agent, f"Task {rollout.task}", **keys)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, f"Task {rollout.task}", run_config=config)
            answer = result.final_output
        except agents.AgentsException:  # as when a reply is cut short
            answer = ""
    _report(rollout, answer)


async def streamed_on_the_agents_sdk(rollout):
    await on_the_agents_sdk(rollout, stream=True)


def on_smolagents(rollout):
    import smolagents

    model = smolagents.OpenAIModel("policy", api_base=rollout.base_url, api_key=rollout.api_key)
    tools = [smolagents.tool(stock)]
    agent = smolagents.ToolCallingAgent(tools, model, max_steps=2, verbosity_level=-1)
    answer = ""
    with contextlib.suppress(smolagents.AgentError):
        answer = str(agent.run(f"Task {rollout.task}"))
    _report(rollout, answer)
