"""What the layers that run a call need from the ledger, and the recorder of their spans."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, Self

from toolcell_proto.calls import CallError, CallResult
from toolcell_proto.events import ToolOutput
from toolcell_proto.spans import Attributes, Span, SpanName, TraceContext, new_span_id
from toolcell_runtime.ledger.lease import Lease

logger = logging.getLogger(__name__)


class SpanTimer:
    """Times a block, and then records it as a span."""

    span: Span

    def __init__(
        self, name: str, parent_id: str, attributes: Attributes, record: Callable[[Span], None]
    ) -> None:
        self.attributes = attributes
        self.error: str | None = None
        self._name, self._parent_id, self._record = name, parent_id, record

    def __enter__(self) -> Self:
        self._start_ns = time.time_ns()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.span = Span(
            name=self._name,
            id=new_span_id(),
            parent_id=self._parent_id,
            start_ns=self._start_ns,
            end_ns=time.time_ns(),
            attributes=self.attributes,
            error=self.error or (kind.__name__ if kind else None),
        )
        self._record(self.span)


class Attempt:
    def __init__(self, lease: Lease, *, idempotent: bool = False, streams: bool = False) -> None:
        self._lease = lease
        self.large_arguments = lease.large_arguments
        self._idempotent = idempotent
        self.number = lease.attempt
        self._streams = streams
        self.manifest = lease.manifest
        """The digest of the manifest that the call starts from."""
        self.memory = lease.memory
        self.start_ns = time.time_ns()
        self.span_id = new_span_id()
        self.spans: list[Span] = []
        self._had_effect = False
        self.has_begun = False
        """The call has been given to a sandbox."""
        self.pause_clock: Callable[..., AbstractContextManager[object]] = nullcontext
        """While the tool runs, this keeps a wait from counting against its timeout."""
        self._reporter: ThreadPoolExecutor | None = None
        self._reported_chars = {"stdout": 0, "stderr": 0}

    @property
    def had_effect(self) -> bool:
        """Whether the ledger has been told of something that must not happen twice."""
        return self._had_effect

    @property
    def stopped(self) -> bool:
        """The call was cancelled, its lease was lost, or the worker must exit now."""
        return self._lease.stopped.is_set()

    def on_stop(self, interrupt: Callable[[], None] | None) -> None:
        """Have another thread call `interrupt` when the attempt is stopped. None withdraws it."""
        self._lease.on_stop(interrupt)

    def begin_effect(self) -> bool:
        """Tell the ledger that an outside effect is about to start. If False, it must not start."""
        if not self._had_effect:
            with self.pause_clock():
                if not self._lease.begin_effect(once=not self._idempotent):
                    return False
            self._had_effect = not self._idempotent
        return not self.stopped

    def begin_in_session(self) -> bool:
        """No call runs twice in a session, whatever its effects. If False, it must not start."""
        assert self._lease.session
        if not (
            self.has_begun or self._lease.session.is_presumed_begun or self._lease.begin_effect(once=True)
        ):
            return False
        self.has_begun = self.has_begun or not self.stopped
        return not self.stopped

    def report_print(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        """Show the call's watchers what the tool has printed. The caller never waits for Redis."""
        if self._lease.job_id or self._streams:
            self._reported_chars[stream] += len(text)
            self._reporter = self._reporter or ThreadPoolExecutor(1, "prints")
            self._reporter.submit(self._emit, ToolOutput(call_id=self._lease.id, stream=stream, text=text))

    def flush_prints(self) -> None:
        """Return once the ledger has all that was reported, which must come before the result."""
        if self._reporter:
            self._reporter.shutdown()

    def report_last_prints(self, result: CallResult) -> None:
        """For a job's attempt that is to be retried, whose result nobody will see."""
        for stream in ("stdout", "stderr") if self._lease.job_id else ():
            if text := getattr(result, stream)[self._reported_chars[stream] :]:
                self._emit(ToolOutput(call_id=self._lease.id, stream=stream, text=text))

    @contextmanager
    def waiting_for(self, reason: str) -> Iterator[None]:
        """Tell the caller why nothing is happening, in words that complete "waiting for"."""
        self._lease.report_waiting(reason)
        try:
            yield
        finally:
            self._lease.report_waiting("")

    def span(self, name: str, attributes: Attributes | None = None) -> SpanTimer:
        return SpanTimer(name, self.span_id, attributes or {}, self.spans.append)

    def end(self, trace: TraceContext, error: CallError | None) -> list[Span]:
        """The spans of the wait in the queue, and of the attempt as a whole."""
        wait = Span(
            name=SpanName.QUEUE_WAIT,
            id=new_span_id(),
            parent_id=trace.span_id,
            # The wait began by Redis's clock, which may be ahead of ours.
            start_ns=min(self._lease.queued_ns, self.start_ns),
            end_ns=self.start_ns,
        )
        whole = Span(
            name=SpanName.ATTEMPT,
            id=self.span_id,
            parent_id=trace.span_id,
            start_ns=self.start_ns,
            end_ns=time.time_ns(),
            attributes={"toolcell.attempt": self.number},
            error=error and error.kind,
        )
        return [wait, whole]

    def _emit(self, output: ToolOutput) -> None:
        try:
            self._lease.emit(output)
        except Exception as error:  # The result has the prints too.
            logger.warning("The prints of %s could not be shown to its watchers: %s", output.call_id, error)
