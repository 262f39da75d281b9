"""The link to a job's trace, or why there is none."""

from typing import Literal, NamedTuple

from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.traces import read_trace_state

Reason = Literal["no_collector", "no_jaeger", "not_sampled", "not_exported"]

_DETAILS: dict[Reason, str] = {
    "no_collector": "No collector has taken this job's spans. For later jobs, `toolcell up` gives its "
    "Jaeger's address, or says what it needs to start one. OTEL_EXPORTER_OTLP_ENDPOINT names a collector of "
    "your own.",
    "no_jaeger": "Its spans go to a collector, but Jaeger's address is not known. Set TOOLCELL_JAEGER_URL.",
    "not_sampled": "The job was not sampled, by its caller's choice or by OTEL_TRACES_SAMPLER.",
    "not_exported": "None of the job's spans has been exported yet. Each is, when it ends.",
}


class TraceAbsent(Message):
    reason: Reason
    detail: str


class TraceLink(NamedTuple):
    """Exactly one is set."""

    url: str | None = None
    absent: TraceAbsent | None = None


async def trace_link(ledger: LedgerClient, jaeger_url: str | None, job_id: str, trace_id: str) -> TraceLink:
    state = await read_trace_state(ledger, job_id)
    if state == "exported" and jaeger_url:
        return TraceLink(f"{jaeger_url.removesuffix('/')}/trace/{trace_id}")
    reason: Reason = (
        "no_jaeger" if state == "exported" or (state == "not_exported" and not jaeger_url) else state
    )
    return TraceLink(absent=TraceAbsent(reason=reason, detail=_DETAILS[reason]))
