"""The gate: the only way out of a sandbox, which has no network interface but loopback."""

from toolcell_workers.network.gate import Gate
from toolcell_workers.network.plan import NetworkPlan, plan_network

__all__ = ["Gate", "NetworkPlan", "plan_network"]
