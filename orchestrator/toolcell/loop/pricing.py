"""The operator's price for a job's model, and whether its `max_cost` can be kept to."""

from collections.abc import Mapping

from toolcell.loop.rules import closest_patterns
from toolcell.loop.turn import Turn
from toolcell.models.usage import has_listed_price
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import JobSpec, ModelSpec
from toolcell_runtime.prices import Price


def stated_price(model: ModelSpec, prices: Mapping[str, Price]) -> Price | None:
    return next((prices[pattern] for pattern in closest_patterns(model.name, prices)), None)


def check_costs_are_known(job: JobSpec, turn: Turn, prices: Mapping[str, Price]) -> None:
    """Refuse to go on under a `max_cost` if any cost is unknown, since the limit would never be reached."""
    totals = zip(job.budgets, turn.totals or [turn.usage] * len(job.budgets), strict=False)
    if not (limited := [spent for budget, spent in totals if budget.max_cost]):
        return
    for model in {agent.model.name: agent.model for _, agent in job.agent.walk()}.values():
        if stated_price(model, prices) is None and not has_listed_price(model):
            raise UsageError(
                f"max_cost cannot be kept to, since {model.name} has no known price. "
                "Use max_tokens, or have the operator state the price in the setting `prices`."
            )
    if any(spent.requests and spent.cost is None for spent in limited):
        raise UsageError(
            "max_cost cannot be kept to, since the cost of an earlier request is unknown, "
            "as when a server reports no tokens. Limit the job with max_steps."
        )
