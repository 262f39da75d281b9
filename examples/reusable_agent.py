"""One agent, many runs. Each has its own history, steps and budget. Needs GOOGLE_API_KEY."""

from toolcell import Agent, tool


@tool
def count_letter(word: str, letter: str) -> int:
    """Count how often a letter occurs in a word."""
    return word.count(letter)


if __name__ == "__main__":
    agent = Agent("google:gemini-3.8-flash", instructions="Be brief.", tools=[count_letter], max_steps=2)
    for question in ["How many r are in strawberry?", "How many s are in mississippi?"]:
        result = agent.run(question)
        print(result.error or result.text, f"({result.usage.requests} steps)")
