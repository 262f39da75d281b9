"""The model must call one tool first, and is then free to answer. Needs GOOGLE_API_KEY."""

import calendar

from toolcell import Agent, tool


@tool
def weekday(year: int, month: int, day: int) -> str:
    """Name the day of the week of a date."""
    return calendar.day_name[calendar.weekday(year, month, day)]


@tool
def is_leap_year(year: int) -> bool:
    """Say whether a year has 366 days."""
    return calendar.isleap(year)


if __name__ == "__main__":
    agent = Agent("google:gemini-3.8-flash", tools=[weekday, is_leap_year], tool_choice="weekday")
    result = agent.run("What day was 20 July 1969?")
    print(result.error or result.text)
