"""A tool with an enum and a default, both of which the model sees in its schema. Needs OPENAI_API_KEY."""

from enum import StrEnum

from toolcell import Agent, tool

CELSIUS = {"Oslo": 5, "Cairo": 30}


class Unit(StrEnum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"


@tool
def get_temperature(city: str, unit: Unit = Unit.CELSIUS) -> str:
    """Look up a city's temperature in a sample table.

    Args:
        city: Oslo or Cairo.
        unit: The scale to answer in.
    """
    degrees = CELSIUS[city] if unit is Unit.CELSIUS else CELSIUS[city] * 9 / 5 + 32
    return f"{degrees:g} degrees {unit} in {city}"


if __name__ == "__main__":
    agent = Agent("openai:gpt-6.2-sol", tools=[get_temperature])
    result = agent.run("How warm is Oslo? And Cairo, in Fahrenheit?")
    print(result.error or result.text)
