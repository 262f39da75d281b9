import pytest

from toolcell import UsageError
from toolcell.loop.pricing import check_costs_are_known
from toolcell.loop.turn import Turn
from toolcell_proto.jobs import AgentSpec, Budget, JobSpec, ModelSpec, Usage
from toolcell_runtime.prices import Price


def test_a_sub_agent_stops_once_the_cost_under_its_parents_budget_is_unknown():
    agent = AgentSpec(model=ModelSpec(name="vllm:any"))
    job = JobSpec.model_construct(agent=agent, budgets_above=(Budget(max_tokens=None, max_cost=1),))
    prices, known = {"*": Price(input=1, output=1)}, Usage(requests=1, cost=0.1)

    check_costs_are_known(job, Turn(totals=[known, known]), prices)
    with pytest.raises(UsageError, match="earlier request is unknown"):
        check_costs_are_known(job, Turn(totals=[known, Usage(requests=2)]), prices)
