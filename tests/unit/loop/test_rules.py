import pytest

from toolcell.loop.rules import requests_per_minute, rule_on
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolSpec


@pytest.mark.parametrize(
    ("permissions", "rules", "expected"),
    [
        ({}, {}, "allow"),
        ({"destructive": True}, {}, "ask"),
        ({"destructive": True}, {"delete_*": "allow"}, "allow"),
        ({"require_approval": True}, {"delete_file": "allow"}, "ask"),
        ({"require_approval": True}, {"*": "deny"}, "deny"),
        ({}, {"*": "deny", "delete_*": "ask"}, "ask"),
        ({}, {"delete_file": "allow", "delete_file*": "deny"}, "allow"),
        ({}, {"dele*": "allow", "*file": "deny"}, "deny"),
        ({}, {"DELETE_*": "deny"}, "allow"),
    ],
)
def test_the_closest_rule_decides_whatever_their_order(permissions, rules, expected):
    tool = ToolSpec(name="delete_file", permissions=Permissions(**permissions))

    assert rule_on(tool, rules).rule == rule_on(tool, dict(reversed(rules.items()))).rule == expected


def test_the_closest_rate_limit_applies():
    limits = {"google:*": 60, "google:gemini-3.8-flash": 600}

    assert requests_per_minute("google:gemini-3.8-flash", limits) == 600
    assert requests_per_minute("google:other", limits) == 60
    assert requests_per_minute("openai:gpt", limits) is None
