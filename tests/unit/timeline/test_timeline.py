from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.cli.follow import describe_request
from toolcell.cli.narrator import Narrator
from toolcell.timeline.parts import argument_parts
from toolcell.timeline.timeline import START, Timeline
from toolcell.trace.waterfall import waterfall
from toolcell_proto import events as e
from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.jobs import FinishReason, JobResult
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.progress import WorkProgress

CALL = {"call_id": "j.1.0", "name": "pay"}
ASK = {"arguments": {}, "reason": "Asked.", "permissions": Permissions()}
BUSY = CallError(kind=ErrorKind.FAILED, message="Busy.")
OPENING = {0: e.Started(prompt="Go."), 10: e.StepStarted(step=1), 20: e.StepFinished(step=1)}


def fold(events, max_chars=None):
    """`events` are by their time in milliseconds."""
    timeline = Timeline("j", max_chars)
    for time, event in events.items():
        timeline.add(event.model_copy(update={"id": f"{1000 + time}-0"}))
    return timeline


def span(name, start):
    return Span(name=name, id="s", parent_id=None, start_ns=(1000 + start) * 10**6, end_ns=0)


def work(state, id="j.1.0", since=0, started=0, served=True):
    times = {"since_us": (1000 + since) * 1000, "started_us": (1000 + started) * 1000}
    return WorkProgress(id=id, name="", state=state, queue="plain", served=served, embedded=False, **times)


def phases(entry):
    return [(each.kind, each.end_ms and each.end_ms - 1000) for each in entry.phases]


def test_a_calls_phases_account_for_all_its_time():
    timeline = fold(
        OPENING
        | {
            21: e.ToolCalled(**CALL, arguments={}),
            22: e.ApprovalRequested(**CALL, **ASK),
            100: e.ApprovalDecided(**CALL, arguments={}, approved=True, by="ada"),
            400: e.ToolRetried(
                **CALL,
                attempt=1,
                error=BUSY,
                delay_seconds=0.1,
                spans=(span("queue wait", 200), span("attempt", 300)),
            ),
            700: e.ToolFinished(
                **CALL, result=CallResult(), spans=(span("queue wait", 500), span("attempt", 600))
            ),
        }
    )
    assert phases(timeline.entries()[-1]) == [
        *[("approval", 100), ("held", 200), ("queued", 300), ("attempt", 400)],
        *[("backoff", 500), ("queued", 600), ("attempt", 700)],
    ]


def test_only_the_ledger_tells_held_queued_and_running_apart():
    timeline = fold(OPENING | {21: e.ToolCalled(**CALL, arguments={})})
    cases = [[], [work("blocked")], [work("ready")], [work("ready", served=False)], [work("delayed")]]
    labels = [timeline.entries(each)[-1].label for each in cases]
    assert labels == ["held", "held", "queued", "stalled", "backing off"]
    running = timeline.entries([work("assigned", since=50, started=80)])[-1]
    assert (running.state, phases(running)) == ("running", [("held", 50), ("queued", 80), ("attempt", None)])


def test_a_step_that_no_orchestrator_has_taken_is_shown():
    step = fold({0: e.Started(prompt="Go.")}).entries([work("ready", id="j", served=False)])[-1]
    assert (step.id, step.label) == ("step-1", "stalled")
    assert "to be started" in step.waiting


def test_a_sub_agents_request_is_shown_beneath_the_call_that_started_it():
    inner = {"call_id": "child.1.0", "name": "wire"}
    events = OPENING | {
        21: e.ToolCalled(**CALL, arguments={}),
        22: e.AgentStarted(**CALL, job_id="child"),
        30: e.ApprovalRequested(**inner, **ASK, agent="pay"),
    }
    *_, outer, asking = fold(events).entries()
    assert (outer.state, asking.state) == ("delegated", "needs_approval")
    assert (asking.name, asking.parent_id) == ("pay/wire", outer.id)
    decided = fold(events | {40: e.ApprovalDecided(**inner, arguments={}, approved=True, by="ada")})
    assert (decided.entries()[-1].label, decided.entries()[-1].is_open) == ("approved", False)


def test_the_requests_of_a_deeper_sub_agent_are_not_shown_inside_one_another():
    asks = {
        30 + n: e.ApprovalRequested(call_id=f"deep.1.{n}", name="wire", **ASK, agent="pay/clerk")
        for n in range(2)
    }
    calls = {21: e.ToolCalled(**CALL, arguments={}), 22: e.AgentStarted(**CALL, job_id="child")}
    assert [entry.parent_id for entry in fold(OPENING | calls | asks).entries()[-2:]] == ["j.1.0"] * 2


def test_a_steps_failed_requests_are_numbered_in_one_series():
    failures = {10 + n: e.StepRetried(step=1, attempt=1, error=why) for n, why in enumerate(["429", "Long."])}
    assert [part.label for part in fold(failures).entries()[-1].parts] == ["attempt 1", "attempt 2"]


def test_a_retried_jobs_bars_are_drawn_against_all_its_attempts():
    first = Span(name="invoke_agent a", id="1", parent_id=None, start_ns=0, end_ns=10)
    second = Span(name="invoke_agent a", id="2", parent_id="1", start_ns=10, end_ns=20)
    assert [line.plain.count("█") for line in waterfall([first, second], 48)] == [10, 10]


def test_arguments_that_wait_for_approval_are_never_cut():
    arguments = {"sql": "x" * 500}
    called = OPENING | {21: e.ToolCalled(**CALL, arguments=arguments)}
    assert fold(called, 100).entries()[-1].parts[0].cut == 400
    asked = called | {22: e.ApprovalRequested(**CALL, **ASK | {"arguments": arguments})}
    assert fold(asked, 100).entries()[-1].parts[0].text == arguments["sql"]


def test_a_key_cannot_pass_for_the_path_to_another_argument():
    parts = argument_parts({"edits": [{"new": "a\nb", "at": 1}], "edits[0].at": "1"})
    assert [(part.label, part.text, part.is_string) for part in parts] == [
        ("edits[0].new", "a\nb", True),
        ("edits[0].at", "1", False),
        ('"edits[0].at"', "1", True),
    ]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text("abc", max_size=60), min_size=1, max_size=8))
def test_long_prints_keep_both_ends_and_count_the_rest(pieces):
    prints = {
        30 + n: e.ToolOutput(call_id="j.1.0", stream="stdout", text=text) for n, text in enumerate(pieces)
    }
    [part] = fold(OPENING | {21: e.ToolCalled(**CALL, arguments={})} | prints, 40).entries()[-1].parts
    head, _, tail = part.text.partition("\n[…]\n")
    whole = "".join(pieces)
    assert (head, tail) == (whole[: len(head)], whole[len(head) + part.cut :])
    assert len(part.text) <= 45


def events_of(id):
    call = {"call_id": id, "name": "pay"}
    return st.sampled_from(
        [
            e.ApprovalRequested(**call, **ASK),
            e.ApprovalDecided(**call, arguments={}, approved=False, by="ada"),
            e.ApprovalDecided(**call, arguments={}, approved=True, by="ada"),
            e.ToolRequested(**call, arguments={}),
            e.ToolOutput(call_id=id, stream="stdout", text="."),
            e.ToolRetried(
                **call, attempt=1, error=BUSY, delay_seconds=0.015, spans=(span("attempt", 10**6),)
            ),
            e.ToolFinished(**call, result=CallResult(attempts=1), spans=(span("attempt", -500),)),
        ]
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(events_of("j.1.0") | events_of("j.1.1"), st.booleans()), max_size=12))
def test_a_watcher_who_reads_only_changes_ends_with_the_whole_timeline(script):
    calls = {21 + n: e.ToolCalled(call_id=f"j.1.{n}", name="pay", arguments={}) for n in range(2)}
    timeline, seen, cursor = fold(OPENING | calls), {}, START
    finish = e.Finished(result=JobResult(finish_reason=FinishReason.CANCELLED))
    for number, (event, looks) in enumerate([*script, (finish, True)]):
        timeline.add(event.model_copy(update={"id": f"{1100 + 10 * number}-0"}))
        if looks:
            for entry in [
                *(track.entry() for track in timeline.closed_since(cursor)),
                *timeline.open_entries([], cursor),
            ]:
                seen[entry.id] = entry.model_copy(
                    update={"parts": seen[entry.id].parts} if entry.parts is None else {}
                )
            cursor = timeline.last_event_id
            assert sorted(seen.values(), key=lambda entry: entry.position) == timeline.entries()
    for entry in timeline.entries():
        assert not entry.is_open
        assert all(one.start_ms <= one.end_ms == other.start_ms for one, other in pairwise(entry.phases))


def test_the_terminal_spells_out_what_cannot_be_seen_in_an_approval():
    request = e.ApprovalRequested(
        **CALL, **ASK | {"arguments": {"to": "é ad\u2060min\u00ad\u200f\ufe0f\u00a0"}}
    )
    assert r"é ad\u2060min\xad\u200f\ufe0f\xa0" in describe_request(request)


def test_the_terminal_tells_of_each_attempt_and_of_nested_calls(capsys):
    cell, inner = {"call_id": "j.1.0", "name": "run_python"}, {"call_id": "j.1.0.1", "name": "pay"}
    lost = CallError(kind=ErrorKind.TIMEOUT, message="Too slow.", may_have_run=True)
    narrator = Narrator(lambda *_: [])
    for event in [
        e.ToolCalled(**cell, arguments={}),
        e.ToolCalled(**inner, arguments={}, parent_id="j.1.0"),
        e.ToolOutput(call_id="j.1.0.1", stream="stdout", text="first"),
        e.ToolRetried(**inner, attempt=1, error=BUSY),
        e.ToolFinished(**inner, result=CallResult(error=lost, stdout="second")),
        e.ToolFinished(**cell, result=CallResult(output={"exit_code": 1})),
    ]:
        narrator.show(event)
    assert capsys.readouterr().err.splitlines() == [
        "> run_python({})",
        "    > pay({})",
        "      | first",
        "  pay: attempt 1 ended with failed",
        "      | second",
        "    < pay: timed out, may have run: Too slow.",
        '< run_python: exit code 1: {"exit_code": 1}',
    ]
