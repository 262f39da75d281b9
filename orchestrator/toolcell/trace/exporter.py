"""Exports the spans of jobs as they end, from a thread of each orchestrator.

A job's cursor moves only after a collector has taken its spans, so none is lost with a process. If one dies
between the two, the next sends the same spans again, unchanged, so that a backend can drop the repeats.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from toolcell.trace.spans import spans_since
from toolcell_proto.errors import UnavailableError
from toolcell_proto.events import Finished, JobRetried, StepFinished
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import DamagedValueError
from toolcell_runtime.ledger.traces import CLAIMS, Claim, Exports
from toolcell_runtime.ledger.values import Values
from toolcell_runtime.role import Role
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_runtime.telemetry import Telemetry
from toolcell_runtime.telemetry.conventions import JobSpans
from toolcell_runtime.telemetry.recorder import PROBE_SECONDS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_CLOSE_SECONDS = 5
_MAX_BACKOFF_SECONDS = 30
_REST_FACTOR = 10  # A job is not read again for ten times as long as its last reading took.


class _Export(NamedTuple):
    claim: Claim
    outcome: Claim
    """What the claim becomes, once a collector has taken any spans."""
    spans: JobSpans | None = None


class TraceExporter:
    def __init__(self, exports: Exports, telemetry: Telemetry) -> None:
        self._exports = exports
        self._telemetry = telemetry
        self._unrecorded: list[Claim] = []
        """Claims whose outcome Redis has not taken yet. Kept so that an outage does not send spans twice."""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="toolcell-traces", daemon=True)

    @classmethod
    def start(cls, role: Role, settings: Settings, stack_id: str, telemetry: Telemetry) -> "TraceExporter":
        """It has a connection of its own, which is not opened until something collects."""
        assert settings.redis_url
        connection = BlockingConnection(settings.redis_url.get_secret_value())
        values = Values(connection, FileStore(settings.store_url, role.ledger_id, "values"))
        exporter = cls(Exports(connection, values, role.id, stack_id), telemetry)
        exporter._thread.start()
        return exporter

    def close(self) -> None:
        """Export what is left, for a few seconds at most. Another orchestrator does the rest."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def export_due(self, *, is_last: bool = False) -> int:
        """Returns how many jobs were brought up to date."""
        self._record()
        exports = list(map(self._prepare, self._exports.claim(is_last=is_last)))
        # A job whose export has failed is sent alone, in case its spans are what the collector refuses.
        together = [each for each in exports if not each.claim.failures]
        alone = ([each] for each in exports if each.claim.failures)
        return sum(self._send(group) for group in (together, *alone) if group)

    def _run(self) -> None:
        while not self._closing.is_set():
            seconds: float = PROBE_SECONDS
            try:
                if self._telemetry.has_collector:
                    seconds = 0 if self.export_due() > CLAIMS / 2 else POLL_SECONDS
            except UnavailableError:
                pass  # The heartbeat says so.
            except Exception:
                log.exception("Spans could not be exported.")
            self._closing.wait(seconds)
        with suppress(UnavailableError):
            while self._telemetry.has_collector and self.export_due(is_last=True):
                pass

    def _prepare(self, claim: Claim) -> _Export:
        try:
            return self._read(claim)
        except Exception as error:  # One job's records must not hold up the others' spans.
            log.warning("The spans of job %s could not be read. %s", claim.id, error)
            is_transient = isinstance(error, UnavailableError) and not isinstance(error, DamagedValueError)
            return _Export(claim, _failed(claim) if is_transient else claim)

    def _read(self, claim: Claim) -> _Export:
        started = time.thread_time()
        spec, events = self._exports.read_spec(claim.id), self._exports.read_events(claim.id, claim.turn)
        if not (spec and events) or events[-1].id == claim.cursor:
            return _Export(claim, claim)
        if not self._telemetry.samples(spec.trace):
            return _Export(claim, claim.changed(state="not_sampled"))
        is_over = isinstance(events[-1], Finished)
        if claim.turn and (is_over or any(isinstance(event, JobRetried) for event in events)):
            events = self._exports.read_events(claim.id)
        own, workers = spans_since(spec, events, claim.cursor, self._telemetry.captures_content)
        rest = 0 if is_over else _REST_FACTOR * (time.thread_time() - started)
        advanced = claim.changed(
            cursor=events[-1].id,
            turn=next((event.id for event in reversed(events) if isinstance(event, StepFinished)), None),
            failures=0,
            state="exported" if own or workers else None,
            again_seconds=rest if rest > POLL_SECONDS else 0,
        )
        return _Export(claim, advanced, JobSpans(spec.trace, own, workers) if own or workers else None)

    def _send(self, group: Sequence[_Export]) -> int:
        jobs = [each.spans for each in group if each.spans]
        taken = iter(self._telemetry.deliver(jobs, is_repeat=group[0].claim.failures > 0))
        claims = [each.outcome if not each.spans or next(taken) else _failed(each.claim) for each in group]
        self._unrecorded = claims
        self._record()
        return sum(not claim.failures for claim in claims)

    def _record(self) -> None:
        if self._unrecorded:
            self._exports.end(self._unrecorded)
            self._unrecorded = []


def _failed(claim: Claim) -> Claim:
    return claim.changed(
        failures=claim.failures + 1, again_seconds=min(2**claim.failures, _MAX_BACKOFF_SECONDS)
    )
