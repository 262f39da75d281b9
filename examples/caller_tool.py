"""A tool that needs this process, and so runs in it with no sandbox. Needs GOOGLE_API_KEY."""

from toolcell import Agent, caller_tool

basket: list[str] = []


@caller_tool
def add_to_basket(item: str) -> str:
    """Put one item in the user's shopping basket."""
    basket.append(item)
    return f"The basket has {len(basket)} items."


agent = Agent("google:gemini-3.8-flash", tools=[add_to_basket])
result = agent.run("Add what I need for pancakes.", timeout=120)
print(result.error or sorted(basket))
