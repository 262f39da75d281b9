"""Each example, as a program, with the loopback server in the provider's place."""

import os
import subprocess
import sys

import pytest

from tests.support.components import PROJECT
from tests.support.providers import Say


def call(name, **arguments):
    return Say(calls=[(name, arguments)])


def quote(request):
    return Say(" | ".join(request.results))


@pytest.fixture
def example(agent_stack, provider):
    def example(name, *replies, typed=""):
        provider.expect(*replies)
        command = [sys.executable, PROJECT / "examples" / f"{name}.py"]
        done = subprocess.run(
            command, env=os.environ | agent_stack.env, input=typed, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return example


def test_sum_with_gemini(example):
    assert example("sum_with_gemini", call("sum_numbers", a=15, b=27), quote) == "42.0\n"


def test_weather(example, provider):
    calls = [
        ("get_temperature", {"city": "Oslo"}),
        ("get_temperature", {"city": "Cairo", "unit": "fahrenheit"}),
    ]

    assert (
        example("weather", Say(calls=calls), quote)
        == "5 degrees celsius in Oslo | 86 degrees fahrenheit in Cairo\n"
    )
    assert '"enum": ["celsius", "fahrenheit"]' in provider.requests[0].text
    assert '"default": "celsius"' in provider.requests[0].text


def test_structured_result(example, provider):
    replies = call("summarise", values=[12, 18, 30]), call("final_result", headline="Up", mean=20)

    assert example("structured_result", *replies) == "Report(headline='Up', mean=20.0)\n"
    assert provider.requests[1].results == ['{"mean": 20.0, "largest": 30.0}']


def test_expected_failure(example):
    said = example("expected_failure", call("count_stock", item="mangoes"), quote)

    assert "unknown_item" in said and "We do not sell mangoes." in said and "pears" in said


def test_reusable_agent(example):
    first, second = (
        call("count_letter", word="strawberry", letter="r"),
        call("count_letter", word="mississippi", letter="s"),
    )

    assert example("reusable_agent", first, quote, second, quote) == "3 (2 steps)\n4 (2 steps)\n"


def test_forced_tool(example, provider):
    assert example("forced_tool", call("weekday", year=1969, month=7, day=20), quote) == "Sunday\n"
    assert ["allowedFunctionNames" in request.text for request in provider.requests] == [True, False]


def test_streaming(example):
    said = example("streaming", Say("Here goes.", [("count_down", {"start": 3})]), quote)

    assert said == "Here goes.\n[count_down {'start': 3}]\n3\n2\n1\nlift-off\n[stop]\n"


def test_approve_deletion(example):
    said = example("approve_deletion", call("delete_file", path="draft.txt"), quote, typed="y\n")

    assert said == "Run delete_file with {'path': 'draft.txt'}? [y/N] Deleted draft.txt.\nFiles left: 0\n"


def test_hosted_search(example, provider):
    assert example("hosted_search", call("metres_to_feet", metres=330), quote) == "1083\n"
    assert "googleSearch" in provider.requests[0].text


def test_conversation(example):
    replies = call("multiply", a=6, b=7), quote, call("multiply", a=42, b=2), quote

    assert example("conversation", *replies) == "42\n42 | 84\n"


def test_caller_tool(example):
    calls = [("add_to_basket", {"item": item}) for item in ("milk", "eggs")]

    assert example("caller_tool", Say(calls=calls), Say("Done.")) == "['eggs', 'milk']\n"


def test_sub_agent(example):
    replies = (
        call("counter", prompt="Count."),
        call("count_letter", word="strawberry", letter="r"),
        quote,
        quote,
    )

    assert example("sub_agent", *replies) == "3 (4 requests)\n"


@pytest.mark.slow
def test_calls_from_code(example, provider):
    code = "print(sum(order['total'] for order in map(get_order, range(1, 201)) if order['is_late']))"

    assert '"stdout": "5000\\n"' in example("calls_from_code", call("run_python", code=code), quote)
    first, second = provider.requests
    assert "def get_order(number: int) -> Order:" in first.text and '"name": "get_order"' not in first.text
    assert len(second.results) == 1
