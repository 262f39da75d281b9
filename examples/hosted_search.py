"""The provider searches the web on its side, beside a tool in a sandbox. Needs GOOGLE_API_KEY."""

from toolcell import Agent, hosted_tool, tool


@tool
def metres_to_feet(metres: float) -> int:
    """Convert a length to whole feet."""
    return round(metres / 0.3048)


if __name__ == "__main__":
    agent = Agent("google:gemini-3.8-flash", tools=[hosted_tool("web_search"), metres_to_feet])
    result = agent.run("Look up the height of the Eiffel Tower, and give it in feet.")
    print(result.error or result.text)
