"""A tool fails on purpose, and the model hears why. Needs GOOGLE_API_KEY."""

from toolcell import Agent, ToolFailure, tool

STOCK = {"apples": 12, "pears": 0}


@tool
def count_stock(item: str) -> int:
    """Count an item in the store room."""
    if item not in STOCK:
        raise ToolFailure("unknown_item", f"We do not sell {item}.", details={"items": list(STOCK)})
    return STOCK[item]


if __name__ == "__main__":
    result = Agent("google:gemini-3.8-flash", tools=[count_stock]).run("How many mangoes are left?")
    print(result.error or result.text)
