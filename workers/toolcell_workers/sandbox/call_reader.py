"""Makes a result of the frames that a sandbox sends for one call."""

from collections.abc import Callable, Sequence

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.spans import Span
from toolcell_proto.wire.frames import COUNT, FrameError, Kind
from toolcell_proto.wire.messages import Request, unpack_message
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.call_clock import CallClock
from toolcell_workers.sandbox.prints import Prints, Report
from toolcell_workers.sandbox.requests import RequestHandler, ServiceTable
from toolcell_workers.sandbox.tool_spans import adopt_spans
from toolcell_workers.secrets import Secrets


class CallReader:
    def __init__(
        self,
        seconds: float,
        memory_bytes: int,
        secrets: Secrets,
        services: ServiceTable,
        report: Report,
        send: Callable[[Kind, bytes], None],
    ) -> None:
        self.clock = CallClock(seconds, send)
        self._send = send
        self._seconds, self._memory_bytes = seconds, memory_bytes
        self._secrets = secrets
        self._services = services
        self._prints = {
            Kind.STDOUT: Prints("stdout", secrets, report),
            Kind.STDERR: Prints("stderr", secrets, report),
        }
        self._tool_spans = b""
        self._requests: RequestHandler | None = None

    def feed(self, kind: Kind, payload: bytes) -> CallResult | None:
        """Returns the result, with the call's last frame."""
        if kind is Kind.ANSWER:
            return results.read_answer(payload)
        if kind is Kind.FAILURE:
            result = results.read_failure(payload, self._seconds, self._memory_bytes)
            if self.clock.is_overdrawn and result.error and result.error.kind is ErrorKind.TIMEOUT:
                return results.unavailable("The tool was stopped, since Redis or the store kept it waiting.")
            return result
        if kind in self._prints:
            self._prints[kind].add(payload)
        elif kind is Kind.DROPPED and len(payload) == 1 + COUNT.size and payload[0] in self._prints:
            (self._prints[Kind(payload[0])].dropped_bytes,) = COUNT.unpack_from(payload, 1)
        elif kind is Kind.SPANS:
            self._tool_spans = payload
        elif kind is Kind.REQUEST:
            self._requests = self._requests or RequestHandler(
                self._services, lambda reply: self._send(Kind.REPLY, reply), self.clock
            )
            id, service, body = unpack_message(payload)
            self._requests.receive(Request(id, service, self._secrets.in_data.redact(body)))
        else:
            raise FrameError(f"an unexpected {kind.name}")
        return None

    def close(self) -> None:
        self.clock.close()
        if self._requests:
            self._requests.close()

    def with_prints(self, result: CallResult) -> CallResult:
        stdout, stderr = (each.finish() for each in self._prints.values())
        if not (stdout or stderr):
            return result
        dropped_bytes = sum(each.dropped_bytes for each in self._prints.values())
        return result.model_copy(update={"stdout": stdout, "stderr": stderr, "dropped_bytes": dropped_bytes})

    def tool_spans(self, parent: Span) -> Sequence[Span]:
        return adopt_spans(self._tool_spans, parent) if self._tool_spans else ()
