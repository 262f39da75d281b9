"""A tool returns a model, and the agent's answer is validated as another. Needs ANTHROPIC_API_KEY."""

import statistics

from pydantic import BaseModel

from toolcell import Agent, tool


class Summary(BaseModel):
    mean: float
    largest: float


class Report(BaseModel):
    headline: str
    mean: float


@tool
def summarise(values: list[float]) -> Summary:
    """Summarise some numbers."""
    return Summary(mean=statistics.fmean(values), largest=max(values))


if __name__ == "__main__":
    agent = Agent("anthropic:claude-sonnet-5-6", tools=[summarise], output_type=Report)
    result = agent.run("Report on this week's sales: 12, 18, 30.")
    print(result.error or repr(result.output))
