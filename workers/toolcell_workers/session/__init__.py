"""Sandboxes that last from call to call: the code tools' sessions, and MCP servers."""

from toolcell_workers.session.base import Order
from toolcell_workers.session.host import Sessions
from toolcell_workers.session.hosted import Visit
from toolcell_workers.session.keeper import Keeper

__all__ = ["Keeper", "Order", "Sessions", "Visit"]
