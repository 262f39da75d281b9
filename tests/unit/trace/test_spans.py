from hypothesis import given
from hypothesis import strategies as st

from toolcell.trace.spans import REPEATED, RUNNING, spans_since, whole_trace
from toolcell.trace.waterfall import waterfall
from toolcell_proto import events as e
from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.jobs import AgentSpec, FinishReason, JobResult, JobSpec, ModelSpec, Usage
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import Span, TraceContext, new_span_id

MS = 1_000_000
TRACE = TraceContext.new()
SPEC = JobSpec(
    id="j",
    tenant="t",
    agent=AgentSpec(model=ModelSpec(name="google:flash")),
    prompt="private prompt",
    conversation_id="j",
    trace=TRACE,
)
PAY = {"call_id": "j.1.0", "name": "pay"}
ARGUMENTS = {"arguments": {"card": "private card"}}


def span(name, start, end, parent=TRACE.span_id, **fields):
    return Span(name=name, id=new_span_id(), parent_id=parent, start_ns=start * MS, end_ns=end * MS, **fields)


def job_spans(spec, events, with_content):
    return spans_since(spec, events, None, with_content)[0]


def attempt(start, end, **fields):
    return (span("attempt", start, end, TRACE.child("j.1.0").span_id, **fields),)


EVENTS = [
    e.Started(id="0-0", prompt=SPEC.prompt),
    e.StepStarted(id="100-0", step=1),
    e.StepRetried(
        id="200-0", step=1, attempt=1, error="busy", spans=[span("chat flash", 100, 200, error="503")]
    ),
    e.StepFinished(id="400-0", step=1, spans=[span("chat flash", 300, 400)]),
    e.ToolCalled(id="400-1", **PAY, **ARGUMENTS),
    e.ApprovalRequested(id="400-2", **PAY, **ARGUMENTS, reason="destructive", permissions=Permissions()),
    e.ApprovalDecided(id="1000-0", **PAY, **ARGUMENTS, approved=True, by="operator"),
    e.ToolRetried(
        id="1100-0",
        **PAY,
        attempt=1,
        error=CallError(kind=ErrorKind.FAILED, message="private error"),
        delay_seconds=0.1,
        spans=attempt(1000, 1100, error="failed"),
    ),
    e.ToolFinished(id="1300-0", **PAY, result=CallResult(output="private result"), spans=attempt(1200, 1300)),
    e.StepStarted(id="1300-1", step=2),
    e.StepFinished(id="2000-0", step=2, spans=[span("chat flash", 1900, 2000, attributes={REPEATED: True})]),
    e.Finished(id="2000-1", result=JobResult(finish_reason=FinishReason.STOP, text="private answer")),
]


def test_the_waterfall_shows_where_the_time_went():
    def later(event):  # To the timeline, the time 0 is no time.
        moved = [
            span.model_copy(update={"start_ns": span.start_ns + 10**9, "end_ns": span.end_ns + 10**9})
            for span in getattr(event, "spans", ())
        ]
        return event.model_copy(update={"id": f"{event.time_ns // MS + 1000}-0", "spans": moved})

    assert [line.plain for line in waterfall(whole_trace(SPEC, list(map(later, EVENTS))), 58)] == [
        "invoke_agent agent            2.00 s  ████████████████████",
        "├ queue wait                100.0 ms  ░",
        "├ chat flash ✗ 503          100.0 ms   █",
        "├ queue wait                100.0 ms    ░",
        "├ chat flash                100.0 ms     █",
        "├ execute_tool pay          900.0 ms      █████████",
        "│ ├ approval wait           600.0 ms      ░░░░░░",
        "│ ├ attempt ✗ failed        100.0 ms            █",
        "│ ├ retry wait              100.0 ms             ░",
        "│ └ attempt                 100.0 ms              █",
        "├ chat flash ✗ interrupted  600.0 ms               ██████",
        "└ chat flash                100.0 ms                     █",
    ]


@given(st.integers(1, len(EVENTS) - 1), st.booleans())
def test_a_job_has_one_root_and_no_orphan_wherever_it_is_read_or_cancelled(count, cancelled):
    cancel = e.Finished(id="3000-0", result=JobResult(finish_reason=FinishReason.CANCELLED))
    root, *parts = spans = whole_trace(SPEC, EVENTS[:count] + [cancel] * cancelled)

    ids = {span.id for span in spans}
    assert len(ids) == len(spans)
    assert (root.id, root.parent_id) == (TRACE.span_id, None)
    assert all(part.parent_id in ids for part in parts)
    assert all(root.start_ns <= part.start_ns <= part.end_ns <= root.end_ns for part in parts)
    assert any(RUNNING in span.attributes for span in spans) != cancelled
    assert root.error == ("cancelled" if cancelled else None)


def test_an_attempt_whose_worker_died_still_has_a_span():
    error = CallError(kind=ErrorKind.UNAVAILABLE, message="The worker was lost.")
    spans = job_spans(SPEC, [*EVENTS[:7], e.ToolRetried(id="1500-0", **PAY, attempt=1, error=error)], False)
    (lost,) = [span for span in spans if span.name == "attempt"]
    assert (lost.start_ns, lost.end_ns, lost.error) == (1000 * MS, 1500 * MS, "worker_lost")


def about(call_id, name):
    return {"call_id": call_id, "name": name}


ASKED = {**ARGUMENTS, "reason": "destructive", "permissions": Permissions()}
CELL, INNER, HELPER = about("j.2.0", "run_python"), about("j.2.0.1", "lookup"), about("j.2.1", "helper")
DENIED, OWN, THEIRS = about("j.2.2", "pay"), about("j.2.3", "ask_user"), about("sub.1.0", "pay")
OK = {"result": CallResult(output=1)}
VARIED = [
    *EVENTS[:-1],
    *(
        e.ToolCalled(id=f"2000-{number}", **call, **ARGUMENTS)
        for number, call in enumerate((CELL, HELPER, DENIED, OWN), 1)
    ),
    e.ApprovalRequested(id="2000-5", **DENIED, **ASKED),
    e.ApprovalDecided(id="2001-0", **DENIED, **ARGUMENTS, approved=False, by="operator"),
    e.ToolFinished(id="2110-0", **DENIED, result=CallResult.failure(ErrorKind.DENIED, "No.")),
    e.AgentStarted(id="2110-1", **HELPER, job_id="sub"),
    e.ToolRequested(id="2110-2", **OWN, **ARGUMENTS),
    e.ToolCalled(id="2200-0", **INNER, **ARGUMENTS, parent_id="j.2.0"),
    e.ToolRequested(id="2250-0", **THEIRS, **ARGUMENTS),
    e.ToolFinished(id="2300-0", **INNER, **OK),
    e.ToolFinished(id="2350-0", **THEIRS, **OK),
    e.ToolFinished(id="2400-0", **CELL, result=CallResult.failure(ErrorKind.OUTCOME_UNKNOWN, "Lost.")),
    e.ToolFinished(id="2500-0", **OWN, **OK),
    e.ToolFinished(id="2600-0", **HELPER, **OK),
    e.StepStarted(id="2700-0", step=3),
    e.Summarised(id="2800-0", step=3, text="So far.", messages=4, spans=[span("chat summary", 2700, 2800)]),
    e.StepFinished(id="2900-0", step=3, spans=[span("chat flash", 2800, 2900)]),
]


def test_nested_calls_callers_tools_denials_and_summaries_have_their_spans():
    spans = whole_trace(SPEC, VARIED)
    calls = {span.attributes.get("gen_ai.tool.call.id"): span for span in spans}

    def beneath(call_id):
        return [span.name for span in spans if span.parent_id == calls[call_id].id]

    assert calls.keys() == {None, "j.1.0", "j.2.0", "j.2.0.1", "j.2.1", "j.2.2", "j.2.3"}
    assert "execute_tool lookup" in beneath("j.2.0")
    assert beneath("j.2.3") == ["answer wait"]
    assert beneath("j.2.2") == ["approval wait"]
    assert (calls["j.2.2"].error, calls["j.2.2"].end_ns) == ("denied", 2001 * MS)
    last_step = [span.name for span in spans if span.start_ns >= 2700 * MS and RUNNING not in span.attributes]
    assert last_step == ["chat summary", "chat flash"]


def test_each_later_attempt_of_a_retried_job_is_numbered():
    ending = {"finish_reason": FinishReason.ERROR, "usage": Usage(), "ending_id": "500-0", "trace": TRACE}
    events = [
        e.Started(id="100-0", prompt=SPEC.prompt),
        e.JobRetried(id="600-0", attempt=2, **ending),
        EVENTS[-1],
    ]

    first, second = (line.plain for line in waterfall(whole_trace(SPEC, events), 100))

    assert first.startswith("invoke_agent agent ✗ error")
    assert second.startswith("└ invoke_agent agent, attempt 2 ")


@given(st.integers(1, len(VARIED)), st.sets(st.integers(1, len(VARIED))))
def test_each_span_is_given_once_and_unchanged_wherever_the_cursor_stops(count, stops):
    events = [
        *VARIED[:count],
        e.Finished(id="3000-0", result=JobResult(finish_reason=FinishReason.CANCELLED)),
    ]
    given, cursor, turn = [], None, 0
    for stop in sorted(stop for stop in stops if stop <= count):
        own, workers = spans_since(SPEC, events[turn:stop], cursor, True)
        given += [*own, *workers]
        cursor = events[stop - 1].id
        turn = max((at for at in range(stop) if events[at].type == "step_finished"), default=0)
    given += [span for spans in spans_since(SPEC, events, cursor, True) for span in spans]
    whole = [span for spans in spans_since(SPEC, events, None, True) for span in spans]
    assert sorted(given, key=lambda span: span.id) == sorted(whole, key=lambda span: span.id)


def test_any_process_derives_the_same_spans():
    assert job_spans(SPEC, EVENTS, False) == job_spans(SPEC, EVENTS, False)


def test_content_appears_only_on_request():
    assert "private" not in str(job_spans(SPEC, EVENTS, False))
    captured = str(job_spans(SPEC, EVENTS, True))
    assert all(f"private {part}" in captured for part in ("prompt", "card", "result", "answer"))


def test_a_tools_own_spans_cannot_loop_or_overflow_the_drawing():
    root = span("root", 0, 10, parent=None)
    own = span("x\n" * 500, -5, 50, parent=root.id)
    loop = own.model_copy(update={"parent_id": own.id})
    assert [line.cell_len <= 80 and "\n" not in line.plain for line in waterfall([root, own, loop], 80)] == [
        True
    ] * 3
