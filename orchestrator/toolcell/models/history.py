"""A conversation as it is stored: pydantic-ai's messages, one JSON text each, only ever appended to.

Every provider insists that each call is answered once, in order, in the very next message, and that a
reply comes back with its signatures. So a reply is stored whole, or else only its text is.

A step holds only what lies after the last summary, with the few messages that the summary has kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from toolcell.models.images import CANNOT_SEE, NOT_STORED, REFUSED, fit_images, images_of, withhold_images
from toolcell.models.results import adapt_results
from toolcell.models.summary import Summary, cut, is_prompt, shorten, size_of, transcribe
from toolcell_proto.calls import CallError, CallResult, ErrorKind, Image
from toolcell_proto.limits import MB

DEFAULT_MAX_RESULT_CHARS = 50_000
MAX_STORED_IMAGE_BYTES = 48 * MB  # Later images go with one request, and only a note of them is stored.

_MIN_CUT_CHARS = 200

# A key of a reply's metadata. It names a model that refused images, and the first message that lost them.
_IMAGES_REFUSED = "toolcell_images_refused"

_CUT_SHORT = CallResult(
    error=CallError(
        kind=ErrorKind.CANCELLED, message="The job ended before this call had a result.", may_have_run=True
    )
)


class History:
    def __init__(self, stored: Sequence[bytes], summary: bytes | None = None) -> None:
        self.summary = Summary.model_validate_json(summary) if summary else Summary()
        since = ModelMessagesTypeAdapter.validate_json(b"[" + b",".join(stored) + b"]")
        self._messages = [*self.summary.kept, *since]
        self._stored_count = len(self._messages)
        self._stored_image_bytes = sum(map(_image_bytes, self._messages))
        self.stored_text_bytes = sum(map(len, stored)) - sum(map(_image_bytes, since))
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

    def say(self, prompt: str | Sequence[str | Image], job_id: str | None = None) -> None:
        """`job_id` marks the prompt as that job's task, which a summary keeps word for word."""
        content = prompt if isinstance(prompt, str) else list(map(_as_content, prompt))
        self._messages.append(ModelRequest([UserPromptPart(content)], run_id=job_id))

    def drop_unanswered_prompt(self) -> None:
        """If the provider refused the prompt, keeping it would fail every later job of the conversation."""
        if self.added and is_prompt(self._messages[-1]):
            self._messages.pop()

    def add_reply(self, response: ModelResponse) -> None:
        if self._refusal:
            response.metadata = {**(response.metadata or {}), _IMAGES_REFUSED: self._refusal}
        self._messages.append(response)

    def note_refused_images(self, model: str) -> None:
        """Withhold the images since the last reply. If they are withheld already, withhold all."""
        replies = [index for index, message in enumerate(self._messages) if message.kind == "response"]
        start = replies[-1] if replies and not self._refusal else 0
        has_newer = start and any(map(images_of, self._messages[start:]))
        self._refusal = {"model": model, "start": self.summary.covers + start if has_newer else 0}

    def replace_reply(self, text: str) -> None:
        """Put a text in the place of the reply just added, whose calls will never be answered."""
        if self.added and isinstance(reply := self._messages[-1], ModelResponse):
            self._messages[-1:] = _as_text(reply, text)

    def sizes(self, job_id: str) -> tuple[int, int]:
        """In characters: the job's own prompt, and all the other messages that the model would read."""
        messages = [*self.summary.task, *self._shortened()]
        task = sum(size_of(message) for message in messages if message.run_id == job_id)
        return task, len(self.summary.text) + sum(map(size_of, messages)) - task

    def start_of_newest(self, chars: int, job_id: str) -> int:
        """Where the newest turns that fit in `chars` begin. A call stays with its result, however large."""
        messages, size = self._shortened(), 0
        start = None
        for index in reversed(range(len(messages))):
            if messages[index].run_id != job_id:  # The job's prompt is kept in any case.
                size += size_of(messages[index])
                if start is not None and size > chars:
                    break
            if index <= self._stored_count and self._can_split_at(index):
                start = index
        return start or 0

    def transcript(self, start: int, end: int, max_chars: int) -> tuple[str, int]:
        """As many whole turns from `start` on as fit, and where they end. One that is too long is cut."""
        turns: list[str] = []
        room = max_chars
        while start < end:
            stop = next((index for index in range(start + 1, end) if self._can_split_at(index)), end)
            turn = transcribe(self._messages[start:stop], max_chars)
            if (room := room - len(turn) - 1) < 0 and turns:
                break
            turns.append(turn)
            start = stop
        return "\n".join(turns), start

    def summarised(self, text: str, end: int, job_id: str, max_chars: int) -> Summary:
        """A summary of the messages before `end`, which shortens the rest if they are over `max_chars`."""
        covered = [*self.summary.task, *self._messages[:end]]
        rest = [message for message in self._messages[end:] if message.run_id != job_id]
        limit = max_chars
        while limit > _MIN_CUT_CHARS and sum(size_of(shorten(each, limit)) for each in rest) > max_chars:
            limit = limit * 3 // 4
        return Summary(
            text=text,
            covers=self.summary.covers + end,
            task=tuple(message for message in covered if message.run_id == job_id),
            kept=tuple(self._messages[end : self._stored_count]),
            max_chars=max(limit, _MIN_CUT_CHARS) if sum(map(size_of, rest)) > max_chars else None,
        )

    def for_provider(
        self, provider: str, model: str, sees_images: bool, binds_thinking: bool = False
    ) -> list[ModelMessage]:
        """The messages to send.

        A model that `binds_thinking` refuses its past thinking once the text before that has changed, as a
        summary changes it.
        """
        recent = self._shortened()
        if binds_thinking:
            recent[: len(self.summary.kept)] = map(_without_thinking, recent[: len(self.summary.kept)])
        usable = self._without_unusable_images([*self.summary.task, *recent], model, sees_images)
        messages: list[ModelMessage] = []
        for message in fit_images(self.summary.opening(usable), provider):
            paused = messages[-1] if messages else None
            if isinstance(paused, ModelResponse) and paused.state == "suspended":
                messages.pop()
                if isinstance(message, ModelResponse) and message.provider_name == paused.provider_name:
                    message = replace(message, parts=[*paused.parts, *message.parts])
                else:  # It was never continued, so its hosted call has no result.
                    messages += _as_text(paused, paused.text)
            messages.append(adapt_results(message, provider))
        return messages

    def _can_split_at(self, index: int) -> bool:
        message, before = self._messages[index], self._messages[index - 1] if index else None
        is_continued = isinstance(before, ModelResponse) and before.state == "suspended"
        return is_prompt(message) or (message.kind == "response" and not is_continued)

    def _shortened(self) -> list[ModelMessage]:
        """The messages, with the cuts that the summary has asked for."""
        messages = list(self._messages)
        if max_chars := self.summary.max_chars:
            for index, message in enumerate(messages[: len(self.summary.kept) + 1]):
                if index < len(self.summary.kept) or message.kind == "request":
                    messages[index] = shorten(message, max_chars)
        return messages

    def _without_unusable_images(
        self, messages: list[ModelMessage], model: str, sees_images: bool
    ) -> list[ModelMessage]:
        if not sees_images:
            return [withhold_images(message, CANNOT_SEE) for message in messages]
        first = self.summary.covers - len(self.summary.task)
        refusals = [(message.metadata or {}).get(_IMAGES_REFUSED) for message in messages]
        for end, refusal in enumerate([*refusals, self._refusal]):
            if refusal and refusal["model"] == model:
                refused = slice(max(0, refusal["start"] - first), end)
                messages[refused] = [withhold_images(message, REFUSED) for message in messages[refused]]
        return messages


def _tool_return(call: ToolCallPart, result: CallResult, max_chars: int) -> ToolReturnPart:
    # Stored as text: a tool's own JSON could be read back as a link for the orchestrator to download.
    text = cut(result.for_model(), max_chars)
    images = list(map(_as_content, result.images))
    return ToolReturnPart(
        call.tool_name,
        [text, *images] if images else text,
        call.tool_call_id,
        outcome="success" if result.ok else "failed",
    )


def _as_content(item: str | Image) -> str | BinaryContent:
    return item if isinstance(item, str) else BinaryContent(item.data, media_type=item.media_type)


def _without_thinking(message: ModelMessage) -> ModelMessage:
    if not isinstance(message, ModelResponse):
        return message
    return replace(message, parts=[part for part in message.parts if not isinstance(part, ThinkingPart)])


def _as_text(reply: ModelResponse, text: str | None) -> list[ModelMessage]:
    if not text or not text.strip():
        return []
    return [ModelResponse([TextPart(text)], model_name=reply.model_name, metadata=reply.metadata)]


def _image_bytes(message: ModelMessage) -> int:
    """As they are stored, in base64."""
    return sum(len(image.data) for image in images_of(message)) * 4 // 3
