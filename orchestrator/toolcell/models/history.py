"""A conversation as it is stored: pydantic-ai's messages, one JSON text each, only ever appended to.

Every provider insists that each call is answered once, in order, in the very next message, and that a
reply comes back with its signatures. So a reply is stored whole, or else only its text is.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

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

from toolcell_proto.calls import CallError, CallResult, ErrorKind

DEFAULT_MAX_RESULT_CHARS = 50_000

_CUT_SHORT = CallResult(
    error=CallError(
        kind=ErrorKind.CANCELLED, message="The job ended before this call had a result.", may_have_run=True
    )
)


class History:
    def __init__(self, stored: Sequence[bytes]) -> None:
        self._messages = ModelMessagesTypeAdapter.validate_json(b"[" + b",".join(stored) + b"]")
        self._stored_count = len(stored)

    @property
    def added(self) -> list[ModelMessage]:
        return self._messages[self._stored_count :]

    def dump_added(self) -> list[bytes]:
        return [ModelMessagesTypeAdapter.dump_json([message])[1:-1] for message in self.added]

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

    def unsay(self) -> None:
        """Take back a prompt that drew no reply: it may be what the provider refuses, in every later turn."""
        if self.added and any(isinstance(part, UserPromptPart) for part in self._messages[-1].parts):
            self._messages.pop()

    def add_reply(self, response: ModelResponse) -> None:
        self._messages.append(response)

    def replace_reply(self, text: str) -> None:
        """Put a text in the place of the reply just added, whose calls will never be answered."""
        if self.added and isinstance(reply := self._messages[-1], ModelResponse):
            self._messages[-1:] = _as_text(reply, text)

    def for_provider(self, provider: str, sees_images: bool) -> list[ModelMessage]:
        messages: list[ModelMessage] = []
        for message in self._messages:
            paused = messages[-1] if messages else None
            if isinstance(paused, ModelResponse) and paused.state == "suspended":
                messages.pop()
                if isinstance(message, ModelResponse) and message.provider_name == paused.provider_name:
                    message = replace(message, parts=[*paused.parts, *message.parts])
                else:  # It was never continued, so its hosted call has no result.
                    messages += _as_text(paused, paused.text)
            if isinstance(message, ModelRequest) and any(map(_needs_adapting, message.parts)):
                returns = (part for part in message.parts if isinstance(part, ToolReturnPart))
                message = ModelRequest([_adapt(part, provider, sees_images) for part in returns])
            messages.append(message)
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
    return [ModelResponse([TextPart(text)], model_name=reply.model_name)] if text and text.strip() else []


def _needs_adapting(part: object) -> bool:
    return isinstance(part, ToolReturnPart) and (
        part.outcome == "failed" or not (isinstance(part.content, str) and part.content)
    )


def _adapt(part: ToolReturnPart, provider: str, sees_images: bool) -> ToolReturnPart:
    if part.content == "" and provider == "anthropic":  # It takes no empty text block.
        return replace(part, content="[The result is empty.]")
    if part.files and not sees_images:
        note = f"[The tool also returned {len(part.files)} image(s), which this model cannot see.]"
        part = replace(part, content=f"{part.content_items()[0]}\n{note}")
    # A failure's text is `{"error": ...}` already, and pydantic-ai would wrap it in that again.
    # Anthropic has a flag instead, and Gemini takes an object.
    if part.outcome != "failed" or provider == "anthropic":
        return part
    if provider != "google":
        return replace(part, outcome="success")
    with suppress(ValueError, TypeError):  # A text that was cut is no longer JSON.
        return replace(part, outcome="success", content=json.loads(part.content))  # type: ignore[arg-type]
    return part
