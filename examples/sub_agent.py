"""One agent hands tasks to another, within one budget. Needs GOOGLE_API_KEY."""

from toolcell import Agent, tool


@tool
def count_letter(word: str, letter: str) -> int:
    """Count how often a letter occurs in a word."""
    return word.count(letter)


counter = Agent("google:gemini-3.8-flash", instructions="Answer with a number.", tools=[count_letter])
lead = Agent(
    "google:gemini-3.8-flash",
    tools=[counter.as_tool(name="counter", description="Answers one question about a word's letters.")],
    max_tokens=50_000,
)

if __name__ == "__main__":
    result = lead.run("How many r's are in strawberry?")
    print(result.error or result.text, f"({result.usage.requests} requests)")
