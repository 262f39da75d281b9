"""Gemini adds two numbers by calling a tool, which runs in a sandbox. Needs GOOGLE_API_KEY."""

from toolcell import Agent, tool


@tool
def sum_numbers(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


if __name__ == "__main__":
    result = Agent("google:gemini-3.8-flash", tools=[sum_numbers]).run("What is 15 + 27?")
    print(result.error or result.text)
