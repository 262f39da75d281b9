"""Tokens and cost, as a span's attributes."""

from toolcell_proto.jobs import Usage
from toolcell_proto.spans import Attributes

COST = "toolcell.cost"
TOKEN_PARTS = {
    "cached": "gen_ai.usage.cache_read.input_tokens",
    "thinking": "gen_ai.usage.reasoning.output_tokens",
}


def usage_attributes(usage: Usage) -> Attributes:
    attributes: Attributes = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    for kind, attribute in TOKEN_PARTS.items():
        if count := getattr(usage, f"{kind}_tokens"):
            attributes[attribute] = count
    if usage.cost is not None:
        attributes[COST] = usage.cost
    return attributes
