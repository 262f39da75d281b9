"""Show the model's words, its calls and a tool's prints as they happen. Needs ANTHROPIC_API_KEY."""

import time

from toolcell import Agent, tool


@tool
def count_down(start: int) -> str:
    """Count down to lift-off."""
    for number in range(start, 0, -1):
        print(number)
        time.sleep(0.1)
    return "lift-off"


if __name__ == "__main__":
    agent = Agent("anthropic:claude-sonnet-5-6", tools=[count_down])
    for event in agent.stream("Count down from 3."):
        if event.type == "text" or event.type == "tool_output":
            print(event.text, end="", flush=True)
        elif event.type == "tool_call":
            print(f"\n[{event.name} {event.arguments}]")
        elif event.type == "finish":
            print(f"\n[{event.result.error or event.result.finish_reason}]")
