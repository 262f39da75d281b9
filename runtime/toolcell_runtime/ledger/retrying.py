"""Opens a failed or cancelled job again, to go on from where it stopped. See lua/retrying.lua."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from toolcell_proto.events import Event, Finished, JobRetried, StepFinished, ToolCalled
from toolcell_proto.jobs import FinishReason, JobSpec
from toolcell_proto.spans import TraceContext
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.history import Histories
from toolcell_runtime.ledger.intake import admit
from toolcell_runtime.ledger.script import DAMAGED, DamagedValueError, key, operation
from toolcell_runtime.ledger.values import Account

_OWN_LIMITS = (FinishReason.MAX_STEPS, FinishReason.MAX_TOKENS, FinishReason.MAX_COST)  # Named as the fields.
_TRY_AGAIN = "Your last reply was cut off, or could not be used. Give it again, and keep it short."
_SAVING_SECONDS = 0.1


async def retry_job(ledger: LedgerClient, id: str) -> str | None:
    """Returns why the job cannot be retried, if that is so."""
    run, account = partial(_run, ledger, id), Account(id, ledger.tenant)
    if obstacle := await run("find_obstacle_to_retry"):
        return str(obstacle, "utf-8")
    histories = Histories(ledger.values)
    if not (events := await histories.read_events(key("job", id, "events"))):
        raise DamagedValueError(DAMAGED)
    if not isinstance(ending := events[-1], Finished):
        return None  # Another client came first.
    spec = await ledger.read_spec(id)
    retried = _resumption(events, ending, spec.trace)
    if (reason := ending.result.finish_reason) in _OWN_LIMITS:
        spec = _with_limit_renewed(spec, reason)
    text = spec.model_copy(update={"trace": retried.next_trace}).model_dump_json()
    record = await ledger.values.pack(account, text, [spec.prompt, spec.context])
    event = await histories.pack_event(account, retried)
    retry = partial(run, "retry_job", record, ending=ending.id, event=event, sessions=spec.agent.session_ids)
    while not (reply := await admit(ledger.connection, (ledger.tenant, "retry"), retry, ledger.on_busy)):
        await ledger.connection.sleep(_SAVING_SECONDS)
    return None if reply == 1 else str(reply, "utf-8")


def _resumption(events: Sequence[Event], ending: Finished, trace: TraceContext) -> JobRetried:
    """Where the next attempt begins. A job with no call and no cut reply starts over, from its prompt."""
    attempt, step, correction, has_called = 2, 0, None, False
    for event in events:
        match event:
            case JobRetried():
                attempt, step = event.attempt + 1, event.step
            case StepFinished():
                # A conversation that ends with the model's own text needs something for it to answer.
                step, correction = event.step, event.correction or (_TRY_AGAIN if event.text else correction)
            case ToolCalled():
                correction, has_called = None, True
    goes_on = has_called or bool(correction and ending.result.finish_reason is FinishReason.TRUNCATED)
    return JobRetried(
        attempt=attempt,
        finish_reason=ending.result.finish_reason,
        error=ending.result.error,
        usage=ending.result.usage,
        ending_id=ending.id,
        trace=trace,
        step=step if goes_on else 0,
        correction=correction if goes_on else None,
    )


def _with_limit_renewed(spec: JobSpec, limit: str) -> JobSpec:
    """The limit grows by what it was at first."""
    current = getattr(spec.agent, limit)
    first = {limit: current} | spec.first_limits
    agent = spec.agent.model_copy(update={limit: current and current + first[limit]})
    return spec.model_copy(update={"agent": agent, "first_limits": first})


async def _run(ledger: LedgerClient, id: str, name: str, blob: bytes = b"", **options: Any) -> Any:
    return await ledger.connection.send(
        operation(name, blob, tenant=ledger.tenant, stack=ledger.stack_id, job=id, **options)
    )
