"""The loop's decisions, played against the ledger's rules with no I/O."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.loop.checks import MAX_AGENT_DEPTH
from toolcell.loop.machine import MAX_PARALLEL_AGENTS, Ask, Record, next_action
from toolcell.loop.replies import MAX_ATTEMPTS, MAX_CORRECTIONS, pauses_other_jobs, retry_delay, review_reply
from toolcell.loop.turn import Turn
from toolcell.models.exchange import Ending, Fault, Reply, RequestedCall
from toolcell_proto.calls import CallResult
from toolcell_proto.events import ApprovalDecided, Finished, ToolFinished, event_adapter
from toolcell_proto.jobs import AgentSpec, JobSpec, ModelSpec, SubAgent, Usage
from toolcell_proto.limits import MAX_CALLS_PER_STEP, MB
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolsetSource, ToolsetSpec, ToolSpec

TOOLS = {
    "plain": Permissions(),
    "read": Permissions(filesystem="read"),
    "write": Permissions(filesystem=True),
    "send": Permissions(destructive=True),
    "erase": Permissions(destructive=True, filesystem=True),
    "guarded": Permissions(require_approval=True),
}
TOOLSET = ToolsetSpec(
    source=ToolsetSource(name="tools.py", bundle="0" * 64),
    tools=tuple(ToolSpec(name=name, permissions=permissions) for name, permissions in TOOLS.items()),
)
ANSWER = Reply(text="Done.")


def calling(*names, arguments="{}"):
    return Reply(calls=[RequestedCall(name, arguments) for name in names])


class Play:
    """Runs a job to its end, as the ledger would."""

    def __init__(self, replies, approves=lambda: True, **agent):
        spec = AgentSpec(model=ModelSpec(name="google:any"), toolsets=(TOOLSET,), **agent)
        self.job = JobSpec(
            id="j", tenant="t", agent=spec, prompt="Go.", conversation_id="j", trace=TraceContext.new()
        )
        self.events, self.waves, self.asks = [], [], []
        replies = iter(replies)
        while not self.of("finish"):
            turn = Turn.of(self.events)
            action = next_action(self.job, turn)
            if isinstance(action, Ask):
                assert None not in turn.answers
                self.asks.append(action)
                action = review_reply(self.job, turn, next(replies, ANSWER))
            self._record(Record([action]) if isinstance(action, Finished) else action, approves)
        self.result = self.events[-1].result

    def of(self, kind):
        return [event for event in self.events if event.type == kind]

    def errors(self):
        return [event.result.error for event in self.of("tool_result") if event.result.error]

    def _record(self, record, approves):
        assert record.events or record.calls
        self.events += [event_adapter().validate_json(event.model_dump_json()) for event in record.events]
        pending = [event for event in record.events if event.type == "approval"]
        assert not (pending and record.calls)
        for request in pending:
            asked = request.model_dump(include={"call_id", "name", "arguments"})
            self.events.append(ApprovalDecided(**asked, approved=approves(), by="test", reason="Not today."))
        if record.calls:
            self.waves.append(record.calls)
        for call in reversed(record.calls):
            self.events.append(
                ToolFinished(
                    call_id=call.id, name=getattr(call, "tool", call).name, result=CallResult(output=1)
                )
            )


requested_calls = st.builds(
    RequestedCall,
    st.sampled_from([*TOOLS, "missing", "final_result"]),
    st.sampled_from(["{}", "{}", "{}", "", '{"a": 1}', '{"a": ', "[1]", '{"a": NaN}']),
)
outcomes = st.builds(
    Reply,
    ending=st.sampled_from([*[Ending.COMPLETE] * 20, *Ending]),
    text=st.sampled_from(["", "Hello", "{}"]),
    calls=st.lists(requested_calls, max_size=6),
    usage=st.just(Usage(requests=1, input_tokens=7, output_tokens=3)),
)
agents = st.fixed_dictionaries(
    {
        "max_steps": st.integers(1, 6),
        "max_tokens": st.none() | st.integers(1, 60),
        "tool_choice": st.sampled_from(["auto", "auto", "auto", "required", "none", "plain"]),
        "approval": st.dictionaries(
            st.sampled_from([*TOOLS, "*"]), st.sampled_from(["allow", "ask", "deny"])
        ),
        "output_schema": st.sampled_from([None, None, {"type": "object"}]),
    }
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(outcomes, min_size=1, max_size=6), agents, st.randoms(use_true_random=False))
def test_every_job_ends_with_each_call_answered_once_and_run_only_as_allowed(replies, agent, random):
    play = Play(replies, lambda: random.random() < 0.7, **agent)

    called = [event.call_id for event in play.of("tool_call")]
    assert sorted(event.call_id for event in play.of("tool_result")) == sorted(set(called)) == sorted(called)
    assert len(play.asks) <= agent["max_steps"]
    assert play.result.usage.requests == len(play.asks)
    verdicts = {event.call_id: event.approved for event in play.of("decision")}
    wave_of = {call.id: number for number, wave in enumerate(play.waves) for call in wave}
    ran = sorted((call for wave in play.waves for call in wave), key=lambda call: called.index(call.id))
    for position, call in enumerate(ran):
        needs = call.tool.permissions
        rule = agent["approval"].get(call.tool.name, agent["approval"].get("*"))
        assert rule != "deny" and agent["tool_choice"] != "none"
        assert replies[int(call.id.split(".")[1]) - 1].ending in (Ending.COMPLETE, Ending.PAUSED)
        assert isinstance(json.loads(call.arguments), dict)
        if rule == "ask" or needs.require_approval or (needs.destructive and rule != "allow"):
            assert verdicts[call.id]
        for earlier in ran[:position]:
            had = earlier.tool.permissions
            if (had.filesystem is True and needs.filesystem) or (had.destructive and needs.destructive):
                assert wave_of[earlier.id] < wave_of[call.id]


def test_calls_wait_only_for_those_that_they_must():
    play = Play([calling("read", "write", "plain", "send", "read", "erase", "read", "send")])

    assert [[int(call.id[-1]) for call in wave] for wave in play.waves] == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert [call.workspace_id for call in play.waves[0]] == ["j", "j", None, None]


def test_a_denial_carries_its_reason_and_does_not_hold_up_the_rest():
    play = Play([calling("erase", "read")], approves=lambda: False)

    assert [(error.kind, error.message) for error in play.errors()] == [
        ("denied", "A person denied this call: Not today.")
    ]
    assert [[call.tool.name for call in wave] for wave in play.waves] == [["read"]]


def test_what_runs_is_what_was_shown_for_approval():
    play = Play([calling("guarded", arguments='{"path": "harmless", "path": "precious"}')])

    assert play.of("approval")[0].arguments == {"path": "precious"}
    assert play.waves[0][0].arguments == '{"path":"precious"}'


@pytest.mark.parametrize(
    ("arguments", "flaw"),
    [
        ('{"a": 1,', "not valid JSON"),
        ('"text"', "not a JSON object"),
        ('{"a": 1e999}', "too large"),
        ('{"a": "\\ud800"}', "not valid JSON"),
        ('{"a": ' + "[" * 150 + "]" * 150 + "}", "nested more than 100"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_unusable_arguments_are_a_result_and_nobody_is_asked_to_approve_them(arguments, flaw):
    play = Play([calling("guarded", arguments=arguments)])

    [error] = play.errors()
    assert error.kind == "invalid_arguments" and flaw in error.message
    assert not play.waves and not play.of("approval") and play.result.ok


def test_an_unknown_tool_is_answered_with_the_nearest_name():
    assert Play([calling("plian")]).errors()[0].message == "There is no tool 'plian'. Did you mean 'plain'?"


@pytest.mark.parametrize("choice", ["required", "plain"])
def test_forcing_lasts_until_it_is_obeyed_and_no_longer(choice):
    play = Play([ANSWER, calling("plain")], tool_choice=choice)

    assert [ask.request.tool_choice for ask in play.asks] == [choice, choice, "auto"]
    assert "You must" in play.asks[1].prompt and play.asks[2].prompt is None
    assert play.result.ok


def test_another_tool_than_the_forced_one_does_not_run():
    play = Play([calling("plain", "write"), calling("plain")], tool_choice="plain")

    assert [[call.id for call in wave] for wave in play.waves] == [["j.2.0"]]


def test_a_model_that_never_obeys_fails_the_job_soon():
    play = Play([], tool_choice="required")

    assert len(play.asks) == MAX_CORRECTIONS + 1
    assert play.result.finish_reason == "error" and "must call a tool" in play.result.error


def test_too_many_calls_are_sent_back():
    play = Play([calling(*["plain"] * (MAX_CALLS_PER_STEP + 1)), calling(*["plain"] * MAX_CALLS_PER_STEP)])

    assert f"at most {MAX_CALLS_PER_STEP}" in play.asks[1].prompt
    assert [len(wave) for wave in play.waves] == [MAX_CALLS_PER_STEP]


def test_an_answer_given_beside_other_calls_is_not_accepted():
    play = Play([calling("plain", "final_result"), calling("final_result")], output_schema={"type": "object"})

    assert "alone" in play.errors()[0].message
    assert len(play.asks) == 2 and play.result.output == {}


def test_retries_back_off_are_bounded_and_obey_a_stated_wait():
    transient = Fault("Overloaded", "", transient=True)

    assert [retry_delay(transient, attempt, 1) for attempt in range(1, MAX_ATTEMPTS + 1)] == [
        1,
        2,
        4,
        8,
        16,
        None,
    ]
    assert retry_delay(transient, 3, 0) == 2
    assert retry_delay(Fault("Rejected", ""), 1, 0) is None
    assert retry_delay(Fault("Limit", "", True, True, 42), MAX_ATTEMPTS, 0) == 42
    assert retry_delay(Fault("Limit", "", True, True, 86_400), 1, 0) is None


def test_one_jobs_growing_backoff_holds_back_no_other_job():
    unstated = Fault("ModelRateLimitError", "Slow down.", transient=True, rate_limited=True)
    stated = Fault(
        "ModelRateLimitError", "Slow down.", transient=True, rate_limited=True, retry_after_seconds=9
    )

    assert [pauses_other_jobs(unstated, 1), pauses_other_jobs(unstated, 2), pauses_other_jobs(stated, 2)] == [
        True,
        False,
        True,
    ]
    assert not pauses_other_jobs(Fault("ModelServerError", "Oops.", transient=True, retry_after_seconds=9), 1)


@pytest.mark.parametrize("field", ["text", "arguments"])
def test_a_reply_past_its_limit_ends_the_job_and_is_not_recorded(field):
    huge = "é" * 17 * MB
    play = Play([Reply(text=huge) if field == "text" else calling("plain", arguments=huge)])
    assert "over 32 MB" in play.result.error
    assert sum(len(event.model_dump_json()) for event in play.events) < 2000


def test_a_call_with_an_endless_name_is_not_recorded():
    play = Play([calling("x" * 5000)])
    assert (play.result.text, play.of("tool_call")) == ("Done.", [])


def test_sub_agents_run_together_between_the_calls_that_use_their_files():
    writer = AgentSpec(model=ModelSpec(name="google:any"), toolsets=(TOOLSET,))
    names = ["write", *["agent"] * (MAX_PARALLEL_AGENTS + 1), "read", "plain"]
    play = Play(
        [calling(*names, arguments='{"prompt": "Go."}')],
        agents=(SubAgent(name="agent", description="", agent=writer),),
    )

    waves = [[names[int(call.id.split(".")[2])] for call in wave] for wave in play.waves]
    assert waves == [["write", "plain"], ["agent"] * MAX_PARALLEL_AGENTS, ["agent"], ["read"]]
    assert len({event.job_id for event in play.of("agent_started")}) == MAX_PARALLEL_AGENTS + 1


def test_the_deepest_tree_of_sub_agents_is_small_enough_to_cancel_at_once():
    agent = AgentSpec(model=ModelSpec(name="google:any"))
    for _ in range(MAX_AGENT_DEPTH):
        agent = agent.model_copy(update={"agents": (SubAgent(name="agent", description="", agent=agent),)})
    job = Play([]).job.model_copy(update={"agent": agent})
    widths = []
    while job.agent.agents:
        calls = review_reply(job, Turn(), calling(*["agent"] * 50, arguments='{"prompt": "Go."}')).calls
        job = calls[0].job
        widths.append(len(calls))

    assert widths == [16, 4, 4, 4]
