"""An MCP server's session. It cannot be saved, and its network is open only during a call."""

from toolcell_proto.calls import KINDS_FROM_SANDBOX
from toolcell_proto.wire.frames import Kind
from toolcell_runtime.ledger.replies import SavedSession
from toolcell_runtime.settings import Settings
from toolcell_workers.network import Gate
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.sandbox import Execution, Sandbox, StaleError
from toolcell_workers.session import losses
from toolcell_workers.session.base import Order, Session


class ServerSession(Session):
    def __init__(self, sandbox: Sandbox, settings: Settings) -> None:
        super().__init__(sandbox)
        self._settings = settings

    def wake(self, saved: SavedSession, order: Order) -> None:
        if saved.was_interrupted or not saved.is_current:
            self.losses.add(losses.SERVER_RESTARTED)

    def run(self, order: Order) -> Execution:
        if order.call.tool.permissions.destructive and not order.attempt.begin_effect():
            return Execution(results.cancelled())
        if allowlist := self.sandbox.spec.allowlist:
            self._gate = Gate(
                allowlist, order.attempt, self._settings, self.sandbox.send_network, order.secrets.bound
            )
        try:
            execution, _ = self._invoke(Kind.KERNEL_CALL, order)
        finally:
            self.close_gate()
        if not execution:
            order.attempt.has_begun = False
            raise StaleError
        result = self._gate.explain(execution.result) if self._gate else execution.result
        if lost := self.losses.take():
            result = result.model_copy(update={"lost": lost, "server_restarted": True})
        if result.error and result.error.kind not in KINDS_FROM_SANDBOX:
            self.link.fail(ConnectionError())  # The supervisor has killed the server.
        return execution._replace(result=result)

    def clean(self) -> bool:
        return False
