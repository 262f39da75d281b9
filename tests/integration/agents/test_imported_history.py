"""Jobs that start from a caller's messages, and prompts with images."""

import json

import pytest

from tests.support.providers import MODELS, Say
from tests.support.providers.ended import Ended
from tests.support.providers.limits import images_in, png
from toolcell import Agent, Image, KeyClashError, ScriptedModel, UsageError

GEMINI, OPENAI, CLAUDE, LOCAL = MODELS
HELLO = [{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hello."}]
ECHO = Agent(ScriptedModel("{{prompt}}"))


@pytest.mark.parametrize("source", MODELS)
def test_a_results_messages_go_through_json_to_every_provider(source, provider, run, client):
    calls = [("sum_numbers", {"a": 15, "b": 27}), ("fail", {})]
    provider.expect(Say("Let me see.", calls, thinking="Two calls."), Say("It is 42."), *[Say("Yes.")] * 4)
    saved = json.dumps(run(source, ["Add them.", Image(data=png(2))]).result.messages)

    for model in MODELS:
        result = client.submit(Agent(model), "Sure?", history=json.loads(saved)).result(timeout=60)

        request = provider.requests[-1]
        assert result.text == "Yes." and len(result.messages) == 6, result.error
        assert request.results[0] == "42" and "no_luck" in request.results[1]
        assert "It is 42." in request.text and images_in(request.body) == [("image/png", png(2))]


def test_a_later_job_continues_an_imported_history(provider, client):
    provider.expect(Say("Ada."), Say("Yes."))
    long = [*HELLO, {"role": "user", "content": "é" * 20_000}]
    first = client.submit(Agent(CLAUDE), "Who am I?", history=long)
    first.result(timeout=60)

    result = client.submit(Agent(GEMINI), "Sure?", after=first).result(timeout=60)

    assert len(result.messages) == 7 and "I am Ada." in provider.requests[1].text
    with pytest.raises(UsageError, match="not both"):
        client.submit(Agent(CLAUDE), "Who?", history=HELLO, after=first)


def test_a_key_covers_the_history_and_the_images(client):
    def submit(history=HELLO, width=1):
        return client.submit(ECHO, ["Look.", Image(data=png(width))], history=history, key="imported")

    assert submit().id == submit().id
    assert len(submit().result(timeout=60).messages) == 4
    with pytest.raises(KeyClashError, match="history"):
        submit(history=HELLO[:1])
    with pytest.raises(KeyClashError, match="images"):
        submit(width=2)


@pytest.mark.parametrize("model", MODELS)
def test_a_prompts_texts_and_images_keep_their_order(model, provider, run):
    provider.expect(Say("Two."))

    job = run(model, ["First", Image(data=png(1)), "Second", Image(data=png(2), media_type="image/gif")])

    [request], [started] = provider.requests, job.of("started")
    assert images_in(request.body) == [("image/png", png(1)), ("image/png", png(2))]
    assert request.text.index("First") < request.text.index("image/png") < request.text.index("Second")
    assert (started.prompt, started.images) == ("First\n\nSecond", 2)


def test_a_prompts_image_that_the_provider_would_refuse_becomes_a_note(provider, run):
    provider.expect(Say("One."))

    assert run(CLAUDE, [Image(data=png(9000)), Image(data=png(1))]).result.ok

    [request] = provider.requests
    assert "Image 1 is not shown: it is 9000 by 1" in request.text and len(images_in(request.body)) == 1


def test_a_model_that_refuses_a_prompts_image_is_asked_without_it(provider, client):
    provider.expect(Say("I cannot see it."), Say("No."))

    first = Ended(client.submit(Agent("llamacpp:blind"), ["What is this?", Image(data=png())]))
    second = Ended(client.submit(Agent("llamacpp:blind"), "And now?", after=first.id))

    assert second.result.ok and "Image 1 is not shown" in provider.requests[-1].text
    assert provider.rejections.pop() == "This model takes only text."


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([], "must be some text"),
        (["Look.", png()], "toolcell.Image"),
        (HELLO, "history="),
        (["Look.", Image(data=b"photo.png")], "image 1 is not a whole"),
        ([Image(data=png(padding=9 * 2**20))] * 2, "over 16 MB"),
    ],
)
def test_a_wrong_prompt_is_refused_at_submission(prompt, words, client):
    with pytest.raises(UsageError, match=words):
        client.submit(ECHO, prompt)
