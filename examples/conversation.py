"""Each turn continues the messages of the last. Needs OPENAI_API_KEY."""

from toolcell import Agent, tool


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


if __name__ == "__main__":
    chat = Agent("openai:gpt-6.2-sol", tools=[multiply]).conversation()
    for question in ["What is 6 times 7?", "And twice that?"]:
        result = chat.run(question)
        print(result.error or result.text)
