import asyncio
from contextlib import suppress

from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.google import GoogleModel

from tests.support.providers import MODELS, Say
from toolcell.models.gemini import GeminiModel
from toolcell.models.providers import build, connect
from toolcell_proto.jobs import ModelSpec

PICTURE = ai.BinaryContent(bytes(range(256)), media_type="image/png")
SIGNED = {"provider_name": "google", "provider_details": {"thought_signature": "+/+/c2lnbmVk"}}
ARGUMENTS = {"snake_case": None, "nested": [{"é": None, "large": 2**70, "half": 0.5}], "empty": {}}
CONVERSATION = [
    ai.ModelRequest([ai.UserPromptPart(["What is this?", PICTURE])]),
    ai.ModelResponse(
        [
            ai.ThinkingPart("Hm.", provider_name="google", signature="+/+/"),
            ai.TextPart("Looking."),
            ai.ToolCallPart("look", ARGUMENTS, "a", **SIGNED),
            ai.ToolCallPart("look", {}, "b"),
        ],
        provider_name="google",
    ),
    ai.ModelRequest(
        [ai.ToolReturnPart("look", ARGUMENTS, "a"), ai.ToolReturnPart("look", ["a", PICTURE], "b")]
    ),
    ai.ModelResponse([ai.TextPart("")]),
    ai.ModelRequest([ai.UserPromptPart("And?")]),
]


def test_gemini_is_sent_what_its_sdk_would_send(provider):
    ours = build(ModelSpec(name=MODELS[0]))
    assert isinstance(ours, GeminiModel)
    provider.expect(Say("Done."), Say("Done."))

    async def ask_both():
        for model in (ours, GoogleModel(ours.model_name, provider=connect("google"))):
            with suppress(ModelHTTPError):  # The server refuses a signature that it did not make.
                async with model_request_stream(model, CONVERSATION) as stream:
                    [event async for event in stream]

    asyncio.run(ask_both())

    sent, expected = (request.body for request in provider.requests)
    assert sent == expected
    assert len(sent["contents"]) >= 4
