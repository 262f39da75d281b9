"""The worker's Celery tasks: run one call, or describe one toolset."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext

from toolcell_proto.calls import Call, CallError, CallResult, ErrorKind, Load
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.spans import Span, SpanName
from toolcell_runtime.ledger.lease import Lease, SessionNews
from toolcell_runtime.role import OutageError
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry, log_context, tool_span
from toolcell_workers import policy, retries, sizing, unparsed
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.connection import engine_answers
from toolcell_workers.executor import LASTING_ERRORS, TOOLSET_EXPIRED, Executor, Outcome
from toolcell_workers.nested import NestedCalls

log = logging.getLogger(__name__)

_OUTAGE = (
    "Docker, the file store or the package index failed the worker, whose log has the cause. Try again later."
)
_STOPPED_KINDS = {ErrorKind.TIMEOUT, ErrorKind.OUT_OF_MEMORY, ErrorKind.CRASHED, ErrorKind.UNAVAILABLE}
_UNSTARTED_KINDS = {ErrorKind.DENIED, ErrorKind.INVALID_ARGUMENTS}


class Tasks:
    def __init__(self, settings: Settings, executor: Executor, telemetry: Telemetry) -> None:
        self._settings = settings
        self._executor = executor
        self._telemetry = telemetry

    def run_call(self, lease: Lease) -> str | None:
        if (payload := lease.payload()) is None:
            return None
        call = policy.fit_to_ceiling(Call.model_validate_json(payload), self._settings)
        refusal = policy.refusal(call, self._settings) or sizing.refusal_for_memory(call, lease.memory)
        call = sizing.fit_to_allotment(call, lease.memory)
        idempotent = call.tool.idempotent and not call.tool.permissions.destructive
        attempt = Attempt(lease, idempotent=idempotent, streams=call.streams)
        with (
            log_context(job_id=call.job_id, call_id=call.id, trace_id=call.trace.trace_id),
            self._executor.sessions.visit(lease) if lease.session else nullcontext() as visit,
        ):
            if refusal:
                outcome = Outcome(CallResult.failure(ErrorKind.DENIED, refusal))
            else:
                outcome = self._executor.run(
                    call, attempt, visit=visit, nested=self._nest(call, lease, attempt)
                )
            result, spans = self._record(call, lease, attempt, outcome)
            if visit and not lease.stopped.is_set():
                visit.untold = None
        if not lease.has_left_spans:
            self._telemetry.export(call.trace, spans)
        seconds = (time.time_ns() - attempt.start_ns) / 1e9
        self._telemetry.record_call(call, result, seconds, not outcome.cold_start)
        return result.error.kind.value if result.error else "ok"

    def load_toolset(self, lease: Lease) -> None:
        if (payload := lease.payload()) is None:
            return
        load, attempt = Load.model_validate_json(payload), Attempt(lease)
        is_transient = False
        try:
            tools = self._executor.describe(load, attempt)
            result = CallResult(output=[tool.model_dump(mode="json") for tool in tools])
        except ToolcellError as error:
            kind = ErrorKind.FAILED if isinstance(error, UsageError) else ErrorKind.UNAVAILABLE
            result, is_transient = CallResult.failure(kind, str(error)), not isinstance(error, LASTING_ERRORS)
        result = self._handle_outage(Outcome(result), load.tenant, may_give_back=True)
        # A person is waiting for the load's error, so it gets the smaller number of reruns.
        if is_transient and result.error and self._rerun(lease, result.error, (), has_begun=True):
            return
        lease.finish(result)
        span = Span(
            name=SpanName.LOAD,
            id=load.trace.span_id,
            parent_id=load.trace.parent_id,
            start_ns=lease.submitted_ns,
            end_ns=time.time_ns(),
            attributes={"toolcell.toolset.name": load.toolset.name},
            error=result.error and result.error.kind,
        )
        self._telemetry.export(load.trace, [*attempt.end(load.trace, result.error), *attempt.spans, span])

    def _nest(self, call: Call, lease: Lease, attempt: Attempt) -> NestedCalls | None:
        if not call.is_parent:
            return None
        most_wait_seconds = self._settings.ceiling_for(call.tenant).timeout_seconds
        return NestedCalls(call, lease.make_children(), attempt, most_wait_seconds)

    def _record(
        self, call: Call, lease: Lease, attempt: Attempt, outcome: Outcome
    ) -> tuple[CallResult, list[Span]]:
        """Give the ledger the attempt's outcome: a retry, or the call's result."""
        may_run_again = not (outcome.had_effect or (lease.session and attempt.has_begun))
        result = self._handle_outage(outcome, call.tenant, may_give_back=may_run_again)
        update: dict[str, object] = {"attempts": attempt.number, "trace_id": call.trace.trace_id}
        if error := result.error and retries.assess(result.error, had_effect=outcome.had_effect):
            # A tool can vouch that it did nothing itself, but not for its children.
            if outcome.child_had_effect:
                error = error.model_copy(update={"retryable": False, "may_have_run": True})
            is_writer = call.tool.permissions.filesystem is True and not lease.session
            update["error"] = error
            update["prints_are_output"] = call.tool.prints_are_output and error.kind in _STOPPED_KINDS
            update["files_discarded"] = is_writer and error.kind not in _UNSTARTED_KINDS
        result, spans = result.model_copy(update=update), [*attempt.end(call.trace, error), *outcome.spans]
        may_rerun = may_run_again and error and error.kind is ErrorKind.UNAVAILABLE and not outcome.is_lasting
        if error and may_rerun and self._rerun(lease, error, spans, has_begun=attempt.has_begun):
            return result, spans
        if error and (seconds := retries.backoff_seconds(error, call.tool, lease.failures)) is not None:
            log.info("%s will be retried in %.1f s, after: %s", call.tool.name, seconds, error.kind)
            if isinstance(error.details, unparsed.UnparsedJson):  # Too much to repeat in each retry's event.
                error = error.model_copy(update={"details": None})
            attempt.report_last_prints(result)
            lease.retry(error, seconds, spans)
            return result, spans
        manifest = outcome.manifest if result.ok and outcome.manifest != lease.manifest else None
        session = (
            SessionNews(attempt.has_begun, outcome.lost_sandbox, outcome.inventory) if lease.session else None
        )
        if lease.finish(result, spans, manifest, session, unparsed.encode(result)) and not call.job_id:
            # In a job, the orchestrator makes this span.
            times, content = (lease.submitted_ns, time.time_ns()), self._telemetry.captures_content
            shown = unparsed.as_text(result) if content else result
            arguments = call.arguments or str(lease.large_arguments, "utf-8") if content else ""
            spans.append(tool_span(call.trace, call.tool.name, call.id, arguments, shown, *times, content))
        return result, spans

    def _rerun(self, lease: Lease, error: CallError, spans: Sequence[Span], *, has_begun: bool) -> bool:
        """Have the work done again after a fault of the infrastructure. False if it has been too often."""
        earlier = lease.late_reruns if has_begun else lease.early_reruns
        seconds = retries.rerun_seconds(earlier, has_begun=has_begun)
        if seconds is not None:
            lease.retry(error, seconds, spans, count="late_reruns" if has_begun else "early_reruns")
        return seconds is not None

    def _handle_outage(self, outcome: Outcome, tenant: str, *, may_give_back: bool) -> CallResult:
        """Log an outage, and hide its cause from other tenants, since that names machines, paths and buckets.

        With `may_give_back`, a worker that has lost Docker raises OutageError, which requeues the work.
        """
        result = outcome.result
        if not result.error or result.error.kind is not ErrorKind.UNAVAILABLE:
            return result
        log.warning("%s", result.error.message)
        # A worker with no Docker fails fast, so it would always have a free slot, and draw all the calls.
        if may_give_back and not engine_answers():
            raise OutageError("Docker to answer the worker")
        if tenant == self._settings.tenant or result.error.code == TOOLSET_EXPIRED:
            return result
        return result.model_copy(update={"error": result.error.model_copy(update={"message": _OUTAGE})})
