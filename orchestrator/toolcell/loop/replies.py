"""Decides what to record after a model's reply, and whether to retry a failed request. Pure."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toolcell.loop.callees import tools_for_code
from toolcell.loop.machine import Record, finish, refuse, start_ready_calls, tool_choice, tools_of
from toolcell.loop.output import OUTPUT_TOOL, output_from_call, output_from_text
from toolcell.loop.outside import schema_subject
from toolcell.loop.rules import rule_on
from toolcell.loop.turn import Turn
from toolcell.loop.validation import find_flaws, unquote_scalars
from toolcell.loop.values import parse_arguments
from toolcell.models.exchange import Ending, Fault, Reply, RequestedCall
from toolcell.schemas.names import function_name, suggest
from toolcell_proto.calls import ErrorKind
from toolcell_proto.errors import UsageError
from toolcell_proto.events import ApprovalRequested, Event, StepFinished, ToolCalled, ToolFinished
from toolcell_proto.jobs import FinishReason, JobSpec
from toolcell_proto.limits import MAX_CALLS_PER_STEP, MAX_REPLY_BYTES, MAX_TEXT_BYTES, MB
from toolcell_proto.precheck import find_obvious_mistake
from toolcell_proto.sessions import CELL_TOOL
from toolcell_proto.spans import Span
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.backoff import backoff

MAX_CORRECTIONS = 3
MAX_ATTEMPTS = 6
MAX_RATE_LIMITED_ATTEMPTS = 12
MAX_BACKOFF_SECONDS = 60
MAX_STATED_WAIT_SECONDS = 3600
MAX_CHECKING_SECONDS = 20  # For the arguments of one reply's calls.


@dataclass(frozen=True)
class ReplyRecord(Record):
    replacement: str | None = None
    """The text that the history keeps in place of a reply whose calls will never be answered."""


def retry_delay(fault: Fault, attempt: int, jitter: float) -> float | None:
    """Seconds until the next attempt, or None to give up. `jitter` is from 0 to 1."""
    if not fault.transient or attempt >= (MAX_RATE_LIMITED_ATTEMPTS if fault.rate_limited else MAX_ATTEMPTS):
        return None
    if (stated := fault.retry_after_seconds) is not None:
        return stated if stated <= MAX_STATED_WAIT_SECONDS else None
    return backoff(attempt, jitter, first_seconds=1, most_seconds=MAX_BACKOFF_SECONDS)


def pauses_other_jobs(fault: Fault, attempt: int) -> bool:
    """Whether the model's other jobs wait too. Repeated 429s with no stated wait may be only this job's."""
    return fault.rate_limited and (attempt == 1 or fault.retry_after_seconds is not None)


def review_reply(job: JobSpec, turn: Turn, outcome: Reply | Fault, spans: Sequence[Span] = ()) -> ReplyRecord:
    step = StepFinished(step=turn.next_step, usage=turn.usage + outcome.usage, spans=tuple(spans))
    if isinstance(outcome, Fault):
        return _end(step, FinishReason.ERROR, outcome.message)
    texts = [outcome.text, *(text for call in outcome.calls for text in (call.name, call.arguments))]
    if sum(len(text.encode(errors="replace")) for text in texts) > MAX_REPLY_BYTES:
        remedy = 'Lower settings={"max_tokens": ...}, or ask for less.'
        return _end(
            step, FinishReason.ERROR, f"The model's reply is over {MAX_REPLY_BYTES // MB} MB. {remedy}"
        )
    return _Review(job, turn, step.model_copy(update={"text": outcome.text}), outcome).record()


def _end(step: StepFinished, reason: FinishReason, error: str) -> ReplyRecord:
    """Fail the job. The history keeps only the reply's text, and nothing of a reply that was blocked."""
    kept = "" if reason is FinishReason.BLOCKED else step.text
    return ReplyRecord([step, finish(Turn(step), reason, error)], replacement=kept)


class _Review:
    def __init__(self, job: JobSpec, turn: Turn, step: StepFinished, reply: Reply) -> None:
        self._job = job
        self._step = step
        self._reply = reply
        self._corrections = turn.last.corrections
        self._choice = tool_choice(job.agent, turn)
        self._tools = tools_of(job.agent)
        self._checking_deadline = time.monotonic() + MAX_CHECKING_SECONDS

    def record(self) -> ReplyRecord:
        reply, step = self._reply, self._step
        if reply.ending is Ending.BLOCKED:
            return _end(step, FinishReason.BLOCKED, f"The provider blocked the reply: {reply.detail}")
        if reply.ending is Ending.TRUNCATED:
            remedy = 'Raise settings={"max_tokens": ...}, or ask for less.'
            return _end(step, FinishReason.TRUNCATED, f"The reply was cut off ({reply.detail}). {remedy}")
        if reply.ending is Ending.MALFORMED:
            return self._ask_again(
                f"Your tool call could not be read, so nothing ran ({reply.detail}). Try again."
            )
        if len(reply.calls) > MAX_CALLS_PER_STEP:
            return self._ask_again(f"Nothing ran: make at most {MAX_CALLS_PER_STEP} calls at a time.")
        if any(len(call.name) > MAX_TEXT_BYTES for call in reply.calls):
            return self._ask_again("Nothing ran: a tool's name was far too long. Use the names as given.")
        if reply.ending is Ending.PAUSED and not reply.calls:
            return ReplyRecord([step])
        if not reply.calls and not reply.text.strip():
            return _end(step, FinishReason.EMPTY, "The model's reply was empty.")
        if violation := self._tool_choice_violation():
            return self._ask_again(violation)
        if all(map(self._is_output, reply.calls)) and len(reply.calls) <= 1:
            return self._answer()
        return self._batch()

    def _tool_choice_violation(self) -> str | None:
        """Some servers ignore `tool_choice`, so it is enforced here too."""
        called = {call.name for call in self._reply.calls if not self._is_output(call)}
        if self._choice == "none":
            return "Nothing ran: you may not call tools. Answer without them." if called else None
        if self._choice == "required":
            return None if called else "You must call a tool before you answer."
        if self._choice != "auto" and called != {self._choice}:
            return f"You must first call the tool {self._choice}, and no other."
        return None

    def _answer(self) -> ReplyRecord:
        reply, schema, output = self._reply, self._job.agent.output_schema, None
        try:
            if schema is not None and reply.calls:
                # The output tool never runs, so its arguments stand as the reply's text.
                self._step = self._step.model_copy(update={"text": reply.calls[0].arguments})
                output = output_from_call(schema, reply.calls[0].arguments)
            elif schema is not None:
                output = output_from_text(schema, reply.text)
        except ValueError as error:
            return self._ask_again(f"Your answer is {error}. Call {OUTPUT_TOOL} with a valid answer.")
        finished = finish(Turn(self._step), FinishReason.STOP, output=output)
        return ReplyRecord([self._step, finished], replacement=self._step.text if reply.calls else None)

    def _ask_again(self, correction: str) -> ReplyRecord:
        if self._corrections >= MAX_CORRECTIONS:
            error = (
                f"The model gave {MAX_CORRECTIONS + 1} unusable replies in a row. It was told: {correction}"
            )
            return _end(self._step, FinishReason.ERROR, error)
        update = {"correction": correction, "corrections": self._corrections + 1}
        return ReplyRecord([self._step.model_copy(update=update)], replacement=self._step.text)

    def _batch(self) -> ReplyRecord:
        """No call of a batch starts until every approval in it is decided."""
        announced, obstacles = [], []
        for position, requested in enumerate(self._reply.calls):
            call, obstacle = self._check_call(f"{self._job.id}.{self._step.step}.{position}", requested)
            announced.append(call)
            obstacles += [obstacle] if obstacle else []
        events: list[Event] = [self._step, *announced, *obstacles]
        if any(isinstance(event, ApprovalRequested) for event in obstacles):
            return ReplyRecord(events)
        start = start_ready_calls(self._job, Turn.of(events))
        return ReplyRecord([*events, *start.events], start.calls)

    def _check_call(
        self, call_id: str, requested: RequestedCall
    ) -> tuple[ToolCalled, ToolFinished | ApprovalRequested | None]:
        """The call's event, and the refusal or the request for approval that keeps it from starting."""
        arguments: Any
        schema = self._tools[requested.name].spec.parameters if requested.name in self._tools else None
        try:
            arguments, flaw = parse_arguments(requested.arguments, schema), None
        except ValueError as error:
            arguments, flaw = requested.arguments, f"The arguments are {error}."
        call = ToolCalled(call_id=call_id, name=requested.name, arguments=arguments)
        if self._is_output(requested):
            return call, refuse(
                call, ErrorKind.DENIED, f"Call {OUTPUT_TOOL} alone, once you have all results."
            )
        if call.name not in self._tools:
            return call, refuse(call, ErrorKind.UNKNOWN_TOOL, self._explain_unknown(call.name[:128]))
        tool, toolset = self._tools[call.name]
        rule, reason = rule_on(tool, self._job.agent.approval, self._job.rules_above)
        if rule == "deny":
            return call, refuse(call, ErrorKind.DENIED, reason)
        if not (flaw or toolset):  # No sandbox will check these.
            arguments, flaw = self._check_arguments(arguments, tool)
            call = call.model_copy(update={"arguments": arguments})
        elif rule == "ask" and not flaw:
            flaw = find_obvious_mistake(tool, arguments)
        if flaw:
            return call, refuse(call, ErrorKind.INVALID_ARGUMENTS, flaw)
        if rule == "ask":
            return call, ApprovalRequested(
                call_id=call_id,
                name=call.name,
                arguments=arguments,
                reason=reason,
                permissions=tool.permissions,
                agent=self._job.agent_path,
            )
        return call, None

    def _explain_unknown(self, name: str) -> str:
        if any(name in (tool.name, function_name(tool.name)) for tool in tools_for_code(self._job.agent)):
            return f"Only code can call {name!r}. Call {function_name(name)}(...) inside {CELL_TOOL}."
        return f"There is no tool {name!r}. {suggest(name, self._tools)}"

    def _check_arguments(self, arguments: Any, tool: ToolSpec) -> tuple[Any, str | None]:
        """The arguments to use, and what is wrong with them. As in a sandbox, "3" will do for a number."""
        if time.monotonic() > self._checking_deadline:
            return arguments, "Nothing ran: these calls took too long to check. Make fewer or smaller ones."
        schema, subject = tool.parameters, schema_subject(tool)
        try:
            if not (flaws := find_flaws(schema, arguments, subject)):
                return arguments, None
            unquoted = unquote_scalars(schema, arguments, subject)
            if not find_flaws(schema, unquoted, subject):
                return unquoted, None
        except UsageError as error:
            return arguments, f"Nothing ran: the arguments could not be checked. {error}"
        return arguments, f"Nothing ran: the arguments are not as the schema asks. {'; '.join(flaws)}"

    def _is_output(self, call: RequestedCall) -> bool:
        return call.name == OUTPUT_TOOL and self._job.agent.output_schema is not None
