"""One session's stay on this worker, from its first call here until the ledger is told that it has left."""

import threading
import time

from toolcell_proto.sessions import Lost
from toolcell_runtime.ledger.hosting import Hosting, Standing
from toolcell_runtime.ledger.lease import Lease
from toolcell_workers.sandbox.provisioner import Provisioner, SandboxKey
from toolcell_workers.session.base import Session

_STUCK_SECONDS = 15


class Hosted:
    def __init__(self, hosting: Hosting, sandboxes: Provisioner) -> None:
        self.hosting = hosting
        self.standing: Standing = "open"
        self.ended_at = 0.0
        self.key: SandboxKey | None = None
        self.session: Session | None = None
        self.may_pass_sandbox_on = True
        self.visits = 0
        self.last_visit_at = self.retry_at = 0.0
        self.has_chore = self.has_left = self.is_evicted = False
        self.may_lose = False
        """It is to be evicted even if it would lose something, such as a background process."""
        self.chore_since: float | None = None
        """When its chore began, or the first of a run that have failed."""
        self.lock = threading.Lock()
        """Held while its sandbox is being set up or given up."""
        self.turn = threading.Lock()
        """Held by a call that may not overlap. The ledger cannot ensure that, as a cancelled call runs on."""
        self._sandboxes = sandboxes

    @property
    def live_session(self) -> Session | None:
        session = self.session
        return session if session and not session.link.error else None

    @property
    def memory_bytes(self) -> int:
        return session.memory_bytes if (session := self.session) else 0

    @property
    def is_stuck(self) -> bool:
        """It cannot be saved for now, so its memory cannot be had."""
        since = self.chore_since
        return since is not None and time.monotonic() - since > _STUCK_SECONDS

    def end(self, standing: Standing) -> None:
        """No call begins after this."""
        self.standing, self.ended_at = standing, time.monotonic()
        if (session := self.session) and standing != "job_ended":
            session.abandon_save()

    def give_up_sandbox(self) -> None:
        if (session := self.session) and self.key:
            self.session = None
            session.close_gate()
            is_wanted = self.may_pass_sandbox_on and not self._sandboxes.has_enough_idle(self.key)
            is_reusable = is_wanted and session.clean()
            session.link.fail(ConnectionError())
            self._sandboxes.give_back(self.key, session.sandbox, is_reusable)


class Visit:
    """One call's use of its session, which lasts until the call's result has been recorded."""

    def __init__(self, lease: Lease, hosted: Hosted) -> None:
        self.lease, self.hosted = lease, hosted
        self.outdates_save = False
        self.untold: Lost | None = None
        """Clear it once the ledger has the result. Otherwise the next result tells of it."""
