"""The gate: the only way out of a sandbox, which has no network interface but loopback."""

from toolcell_workers.network.gate import Gate, GateOwner

__all__ = ["Gate", "GateOwner"]
