"""The plan for a summary, against a model that only counts characters."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelHTTPError

from tests.support.providers.limits import png
from toolcell.loop import summarising
from toolcell.models.exchange import ChatRequest, Reply
from toolcell.models.faults import classify
from toolcell.models.history import History
from toolcell.models.images import images_of
from toolcell.models.summary import size_of
from toolcell_proto.calls import CallResult, Image
from toolcell_proto.jobs import ModelSpec

REQUEST = ChatRequest(ModelSpec(name="anthropic:claude"))
SIZES = st.sampled_from([1, 300, 3000, 60_000])


class Conversation:
    def __init__(self, window, notes_chars=200):
        self.window, self.notes = window, Reply(text="n" * notes_chars)
        self.stored, self.summary, self.refusals = [], None, 0

    def step(self, job, reply, results=(), prompt=None):
        """What the model was sent, or None if nothing fits."""
        progress = summarising.Progress()
        while True:
            history = History(self.stored, self.summary)
            history.answer([CallResult(output="r" * size) for size in results])
            if prompt:
                history.say(prompt, job)
            sent = history.for_provider("anthropic", "claude", sees_images=True)
            if sum(map(size_of, sent)) <= self.window:
                history.add_reply(ai.ModelResponse(reply))
                self.stored += history.dump_added()
                return sent
            self.refusals += 1
            if not (progress := summarising.begin(progress, REQUEST, history, job)):
                return None
            while piece := summarising.next_piece(progress, REQUEST, history, job):
                fits = len(piece.prompt) <= self.window
                progress = (
                    summarising.advance(progress, piece, self.notes)
                    if fits
                    else summarising.halve(progress, piece)
                )
            self.summary = summarising.conclude(progress, history, job).model_dump_json().encode()
            self.stored = []


def ids(message, kind):
    return [part.tool_call_id for part in message.parts if isinstance(part, kind)]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.lists(st.lists(SIZES, min_size=1, max_size=3), max_size=3), max_size=4), SIZES)
def test_every_request_comes_to_fit_with_its_task_and_its_calls_paired(jobs, notes_chars):
    conversation = Conversation(5000, notes_chars)
    for number, batches in enumerate(jobs):
        task, results = f"Task {number}.", None
        for sizes in [*batches, []]:
            calls = [ai.ToolCallPart("work", {"text": "a" * size}) for size in sizes]
            prompt = task if results is None else None
            sent = conversation.step(str(number), calls or [ai.TextPart("Done.")], results or (), prompt)
            results = sizes

            assert sent[0].kind == sent[-1].kind == "request"
            assert [getattr(message.parts[0], "content", "") for message in sent].count(task) == 1
            asked = [[], *(ids(message, ai.ToolCallPart) for message in sent)]
            assert asked == [*(ids(message, ai.ToolReturnPart) for message in sent), []]


def test_a_history_that_cannot_shrink_is_given_up_at_once():
    conversation = Conversation(5000)
    conversation.step("job", [ai.ThinkingPart("t" * 9000), ai.ToolCallPart("work")], prompt="Go.")

    assert conversation.step("job", [], results=[10]) is None and conversation.refusals == 2


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (429, "Your input tokens exceed the rate limit of 40,000 a minute."),
        (429, "Too many tokens, please wait before trying again."),
        (400, "max_tokens: 64000 > 32000, which is the maximum allowed number of output tokens"),
    ],
)
def test_other_limits_are_not_taken_for_an_overflow(status, words):
    fault = classify(ModelHTTPError(status, "claude", {"message": words}), REQUEST)

    assert not fault.overflow and fault.transient == (status == 429)


def test_a_stored_summary_keeps_the_images_of_the_task_and_of_recent_results():
    history = History([])
    history.say(["Compare.", Image(data=png(1))], "job")
    for width in (2, 3):
        history.add_reply(ai.ModelResponse([ai.ToolCallPart("draw")]))
        history.answer([CallResult(images=(Image(data=png(width)),))])
    summary = History(history.dump_added()).summarised("Notes.", 3, "job", 10_000)

    sent = History([], summary.model_dump_json().encode()).for_provider("anthropic", "claude", True)

    assert [image.data for message in sent for image in images_of(message)] == [png(1), png(3)]


def test_notes_are_asked_for_at_a_length_that_the_agents_reply_limit_has_room_for():
    request = ChatRequest(REQUEST.model, settings={"max_tokens": 500, "thinking": False})
    history = History(())
    for _ in range(100):
        history.say("word " * 1000)
        history.add_reply(ai.ModelResponse([ai.TextPart("Noted.")]))
    history = History(history.dump_added())
    progress = summarising.begin(summarising.Progress(), request, history, "job")

    asked = summarising.next_piece(progress, request, history, "job").request

    words = int(re.search(r"at most (\d+) words", asked.instructions)[1])
    assert words * 2 <= asked.settings["max_tokens"]
    assert asked.settings["thinking"] is False
