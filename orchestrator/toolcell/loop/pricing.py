"""The operator's price for a job's model, and whether its `max_cost` can be kept to."""

from collections.abc import Mapping

from toolcell.loop.rules import closest_patterns
from toolcell.loop.turn import Turn
from toolcell.models.usage import has_listed_price
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import JobSpec, ModelSpec, Usage
from toolcell_runtime.prices import Price


def stated_price(model: ModelSpec, prices: Mapping[str, Price]) -> Price | None:
    return next((prices[pattern] for pattern in closest_patterns(model.name, prices)), None)


def check_costs_are_known(job: JobSpec, turn: Turn, prices: Mapping[str, Price]) -> None:
    """Before each request under a `max_cost`, which an unknown cost would never reach. Sub-agents count."""
    if any(budget.max_cost for budget in job.budgets):
        for _, agent in job.agent.walk():
            spent = turn.totals[0] if turn.totals else turn.usage
            check_cost_is_known(agent.model, stated_price(agent.model, prices), spent)


def check_cost_is_known(model: ModelSpec, price: Price | None, spent: Usage) -> None:
    if price is None and not has_listed_price(model):
        raise UsageError(
            f"max_cost cannot be kept to, since {model.name} has no known price. "
            "Use max_tokens, or have the operator state the price in the setting `prices`."
        )
    if spent.requests and spent.cost is None:
        raise UsageError(
            "max_cost cannot be kept to, since the cost of an earlier request is unknown, "
            "as when a server reports no tokens. Limit the job with max_steps."
        )
