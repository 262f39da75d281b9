"""The model's code calls a tool 200 times, and the model reads only what it prints. Needs GOOGLE_API_KEY."""

from pydantic import BaseModel

from toolcell import Agent, code_tools, tool


class Order(BaseModel):
    total: int
    is_late: bool


@tool
def get_order(number: int) -> Order:
    """Look up one of the orders 1 to 200."""
    return Order(total=10 * number, is_late=number % 50 == 0)


if __name__ == "__main__":
    agent = Agent("google:gemini-3.8-flash", tools=[code_tools(calls=[get_order])])
    result = agent.run("What do the late orders come to?")
    print(result.error or result.text)
