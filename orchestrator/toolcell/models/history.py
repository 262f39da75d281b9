"""A conversation as it is stored: pydantic-ai's messages, one JSON text each, only ever appended to.

Every provider insists that each call is answered once, in order, in the very next message, and that a
reply comes back with its signatures. So a reply is stored whole, or else only its text is.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from toolcell.models.images import CANNOT_SEE, NOT_STORED, REFUSED, fit_images, images_of, withhold_images
from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.limits import MB

DEFAULT_MAX_RESULT_CHARS = 50_000
MAX_STORED_IMAGE_BYTES = 48 * MB  # Later images go with one request, and only a note of them is stored.

# In a reply's metadata: the model, and the first message from which it was sent no images.
_IMAGES_REFUSED = "toolcell_images_refused"

_CUT_SHORT = CallResult(
    error=CallError(
        kind=ErrorKind.CANCELLED, message="The job ended before this call had a result.", may_have_run=True
    )
)


class History:
    def __init__(self, stored: Sequence[bytes]) -> None:
        self._messages = ModelMessagesTypeAdapter.validate_json(b"[" + b",".join(stored) + b"]")
        self._stored_count = len(self._messages)
        self._stored_image_bytes = sum(map(_image_bytes, self._messages))
        self.stored_text_bytes = sum(map(len, stored)) - self._stored_image_bytes
        self._refusal: dict[str, Any] | None = None

    @property
    def added(self) -> list[ModelMessage]:
        return self._messages[self._stored_count :]

    def dump_added(self) -> list[bytes]:
        room = MAX_STORED_IMAGE_BYTES - self._stored_image_bytes
        kept = (
            withhold_images(message, NOT_STORED) if _image_bytes(message) > room else message
            for message in self.added
        )
        return [ModelMessagesTypeAdapter.dump_json([message])[1:-1] for message in kept]

    def answer(self, results: Sequence[CallResult | None], max_chars: int | None = None) -> None:
        """Answer the last reply's calls, if it has any that are open, by position."""
        last = self._messages[-1] if self._messages else None
        if isinstance(last, ModelResponse) and (calls := last.tool_calls):
            padded = [*results, *[None] * len(calls)]
            parts = [
                _tool_return(call, result or _CUT_SHORT, max_chars or DEFAULT_MAX_RESULT_CHARS)
                for call, result in zip(calls, padded, strict=False)
            ]
            self._messages.append(ModelRequest(parts))

    def say(self, text: str) -> None:
        self._messages.append(ModelRequest([UserPromptPart(text)]))

    def drop_unanswered_prompt(self) -> None:
        """If the provider refused the prompt, keeping it would fail every later job of the conversation."""
        if self.added and any(isinstance(part, UserPromptPart) for part in self._messages[-1].parts):
            self._messages.pop()

    def add_reply(self, response: ModelResponse) -> None:
        if self._refusal:
            response.metadata = {**(response.metadata or {}), _IMAGES_REFUSED: self._refusal}
        self._messages.append(response)

    def note_refused_images(self, model: str) -> None:
        """Withhold the images since the last reply. If they are withheld already, withhold all."""
        replies = [index for index, message in enumerate(self._messages) if message.kind == "response"]
        start = replies[-1] if replies and not self._refusal else 0
        self._refusal = {"model": model, "start": start if any(map(images_of, self._messages[start:])) else 0}

    def replace_reply(self, text: str) -> None:
        """Put a text in the place of the reply just added, whose calls will never be answered."""
        if self.added and isinstance(reply := self._messages[-1], ModelResponse):
            self._messages[-1:] = _as_text(reply, text)

    def for_provider(self, provider: str, model: str, sees_images: bool) -> list[ModelMessage]:
        messages: list[ModelMessage] = []
        for message in fit_images(self._without_unusable_images(model, sees_images), provider):
            paused = messages[-1] if messages else None
            if isinstance(paused, ModelResponse) and paused.state == "suspended":
                messages.pop()
                if isinstance(message, ModelResponse) and message.provider_name == paused.provider_name:
                    message = replace(message, parts=[*paused.parts, *message.parts])
                else:  # It was never continued, so its hosted call has no result.
                    messages += _as_text(paused, paused.text)
            if isinstance(message, ModelRequest) and any(map(_needs_adapting, message.parts)):
                returns = (part for part in message.parts if isinstance(part, ToolReturnPart))
                message = ModelRequest([_adapt(part, provider) for part in returns])
            messages.append(message)
        return messages

    def _without_unusable_images(self, model: str, sees_images: bool) -> list[ModelMessage]:
        if not sees_images:
            return [withhold_images(message, CANNOT_SEE) for message in self._messages]
        messages = list(self._messages)
        refusals = [(message.metadata or {}).get(_IMAGES_REFUSED) for message in messages]
        for end, refusal in enumerate([*refusals, self._refusal]):
            if refusal and refusal["model"] == model:
                refused = slice(refusal["start"], end)
                messages[refused] = [withhold_images(message, REFUSED) for message in messages[refused]]
        return messages


def cut(text: str, max_chars: int) -> str:
    """Keep both ends, since a log says most at its end and a table at its start."""
    if len(text) <= max_chars:
        return text
    tail = max_chars // 4
    note = f"[The result is too long: {len(text) - max_chars} of its {len(text)} characters were cut here.]"
    return f"{text[: max_chars - tail]}\n{note}\n{text[len(text) - tail :]}"


def _tool_return(call: ToolCallPart, result: CallResult, max_chars: int) -> ToolReturnPart:
    # Stored as text: a tool's own JSON could be read back as a link for the orchestrator to download.
    text = cut(result.for_model(), max_chars)
    images = [BinaryContent(image.data, media_type=image.media_type) for image in result.images]
    return ToolReturnPart(
        call.tool_name,
        [text, *images] if images else text,
        call.tool_call_id,
        outcome="success" if result.ok else "failed",
    )


def _as_text(reply: ModelResponse, text: str | None) -> list[ModelMessage]:
    if not text or not text.strip():
        return []
    return [ModelResponse([TextPart(text)], model_name=reply.model_name, metadata=reply.metadata)]


def _image_bytes(message: ModelMessage) -> int:
    """As they are stored, in base64."""
    return sum(len(image.data) for image in images_of(message)) * 4 // 3


def _needs_adapting(part: object) -> bool:
    return isinstance(part, ToolReturnPart) and (part.outcome == "failed" or part.content == "")


def _adapt(part: ToolReturnPart, provider: str) -> ToolReturnPart:
    if part.content == "" and provider == "anthropic":  # It takes no empty text block.
        return replace(part, content="[The result is empty.]")
    # A failure's text is `{"error": ...}` already, and pydantic-ai would wrap it in that again.
    # Anthropic has a flag instead, and Gemini takes an object.
    if part.outcome != "failed" or provider == "anthropic":
        return part
    if provider != "google":
        return replace(part, outcome="success")
    with suppress(ValueError, TypeError):  # A text that was cut is no longer JSON.
        return replace(part, outcome="success", content=json.loads(part.content))  # type: ignore[arg-type]
    return part
