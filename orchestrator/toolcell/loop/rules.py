"""Rules that an agent or an operator gives by name or by pattern."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from toolcell.models.specs import names_resource
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ApprovalRule
from toolcell_proto.tools import ToolSpec

Rules = Mapping[str, ApprovalRule]

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Ruling(NamedTuple):
    rule: ApprovalRule
    reason: str = ""


def rule_on(tool: ToolSpec, rules: Rules, rules_above: Iterable[Rules] = ()) -> Ruling:
    """Whether the tool may run. `rules_above` are those of a sub-agent's parents, and can only deny."""
    for each in rules_above:
        pattern, rule = _closest_rule(tool.name, each)
        if rule == "deny":
            return Ruling("deny", f"The rule for {pattern!r} of an agent above this one forbids this tool.")
    pattern, rule = _closest_rule(tool.name, rules)
    if rule == "deny":
        return Ruling("deny", f"The agent's rule for {pattern!r} forbids this tool.")
    if tool.permissions.require_approval:
        return Ruling("ask", "The tool requires approval.")
    if tool.permissions.destructive and rule != "allow":
        return Ruling("ask", "The tool is destructive.")
    if rule == "ask":
        return Ruling("ask", f"The agent's rule for {pattern!r} asks first.")
    return Ruling("allow")


def _closest_rule(name: str, rules: Rules) -> tuple[str | None, ApprovalRule | None]:
    """The closest pattern decides, and of two as close, the stricter."""
    found = [(pattern, rules[pattern]) for pattern in closest_patterns(name, rules)]
    return max(found, key=lambda each: _STRICTNESS[each[1]]) if found else (None, None)


def requests_per_minute(model: str, limits: Mapping[str, float]) -> float | None:
    return min((limits[pattern] for pattern in closest_patterns(model, limits)), default=None)


def check_model_allowed(model: str, tenant: str, patterns: Sequence[str]) -> None:
    if names_resource(model) and model not in patterns:
        raise UsageError(
            f"{model} names something in an account, so the operator must list it in full in `models`."
        )
    if not closest_patterns(model, patterns):
        raise UsageError(
            f"The tenant {tenant} may not use {model}. It may use: {', '.join(patterns) or 'none'}. "
            "The operator can add to that in `models`."
        )


def is_pattern(text: str) -> bool:
    return any(wildcard in text for wildcard in "*?[")


def closest_patterns(name: str, patterns: Iterable[str]) -> list[str]:
    """The matching patterns that spell out the most of the name. The name itself beats them all."""
    closeness = {
        pattern: (pattern == name, len(pattern) - pattern.count("*") - pattern.count("?"))
        for pattern in patterns
        if fnmatchcase(name, pattern)
    }
    best = max(closeness.values(), default=None)
    return [pattern for pattern, value in closeness.items() if value == best]
