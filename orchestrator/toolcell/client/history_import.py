"""Turns a caller's earlier messages into a history that every provider accepts.

It writes pydantic-ai's JSON by hand, since importing that library would take a client most of a second.
"""

import hashlib
import json
from base64 import urlsafe_b64encode
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, from_json, to_json

from toolcell.client.history_formats import (
    Answer,
    Content,
    Instructions,
    Part,
    Question,
    ToolCall,
    ToolResult,
    read_message,
)
from toolcell.models.image_headers import read_header
from toolcell.schemas.names import ToolNames
from toolcell_proto.calls import Image
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_JSON_DEPTH, MB, is_too_deep

MAX_IMPORTED_BYTES = 64 * MB
MAX_IMPORTED_PARTS = 100_000

_OPENING = "[The conversation begins.]"  # Some providers refuse a history that the model begins.
_NO_RESULT = '{"error": {"kind": "cancelled", "message": "The history has no result for this call."}}'


class ImportedHistory(NamedTuple):
    text: bytes = b""
    """JSON objects with commas between them."""
    length: int = 0
    digest: str | None = None


def import_history(history: Sequence[Any] | str | bytes, instructions: str | None) -> ImportedHistory:
    writer = _Writer(instructions or "")
    for position, message in enumerate(_as_json(history)):
        try:
            for part in read_message(message):
                writer.add(part, message.get("model_name"))
        except UsageError as error:
            raise UsageError(f"history[{position}] {error}") from None
    writer.close_calls()
    if not (text := to_json(writer.messages)[1:-1]):
        return ImportedHistory()
    return ImportedHistory(text, len(writer.messages), hashlib.sha256(text).hexdigest()[:20])


def _as_json(history: object) -> list[Any]:
    try:
        if isinstance(history, str):
            history = history.encode()
        text = history if isinstance(history, bytes) else to_json(history, bytes_mode="base64")
        if len(text) > MAX_IMPORTED_BYTES:
            raise UsageError(
                f"The history cannot be over {MAX_IMPORTED_BYTES // MB} MB. Leave out its oldest messages."
            )
        messages = from_json(text.removeprefix(BOM_UTF8))
    except (PydanticSerializationError, ValueError) as error:
        raise UsageError(f"The history must be a list of messages that JSON can hold: {error}") from None
    if not isinstance(messages, list):
        raise UsageError("The history must be a list of messages, such as result.messages.")
    if is_too_deep(messages):
        raise UsageError(f"The history cannot be nested more than {MAX_JSON_DEPTH} levels deep.")
    return messages


class _Writer:
    """Each reply's calls are answered once, in order, in the very next message."""

    def __init__(self, instructions: str) -> None:
        self.messages: list[dict[str, Any]] = []
        self._instructions = instructions
        self._count = self._calls = 0
        self._open: dict[str, list[dict[str, Any]]] = {}
        """The results that the last reply's calls still lack, by the id that the caller gave each call."""
        self._results: list[dict[str, Any]] = []
        self._questions: list[dict[str, Any]] = []
        self._has_results = False

    def add(self, part: Part, model_name: object) -> None:
        self._count += 1
        if self._count > MAX_IMPORTED_PARTS:
            raise UsageError(f"is past the limit of {MAX_IMPORTED_PARTS:,} parts. Leave out older messages.")
        match part:
            case Instructions(text) if text.strip() not in self._instructions:
                raise UsageError(
                    "is a system message, and a history cannot instruct the agent. "
                    "Remove it, or give the same text as the agent's instructions."
                )
            case Question(content) if content:
                prompt = {"part_kind": "user-prompt", "content": _write_content(content)}
                self._questions.append({"kind": "request", "parts": [prompt]})
            case Answer(text) if text.strip():
                self._reply(model_name).append({"part_kind": "text", "content": text})
            case ToolCall():
                self._add_call(part, self._reply(model_name))
            case ToolResult(id, content, failed):
                if not self._open.get(id):
                    raise UsageError(
                        f"has a result for {id!r:.80}, which is no open call of the reply before it. "
                        "Remove the result, or put the call back."
                    )
                outcome = "failed" if failed else "success"
                self._open[id].pop(0).update(content=_write_content(content), outcome=outcome)
                self._has_results = True

    def close_calls(self) -> None:
        if self._results:
            self.messages.append({"kind": "request", "parts": self._results})
        self.messages += self._questions
        self._open, self._results, self._questions, self._has_results = {}, [], [], False

    def _reply(self, model_name: object) -> list[dict[str, Any]]:
        """The parts of the reply that is being read. Replies in a row become one."""
        if not (self.messages or self._questions):
            self.add(Question([_OPENING]), None)
        if self._questions or self._has_results:
            self.close_calls()
            name = model_name if isinstance(model_name, str) else None
            self.messages.append({"kind": "response", "parts": [], "model_name": name})
        parts: list[dict[str, Any]] = self.messages[-1]["parts"]
        return parts

    def _add_call(self, call: ToolCall, reply: list[dict[str, Any]]) -> None:
        # Nine letters and digits suit every provider. Mistral takes nothing else.
        names = {"tool_name": ToolNames(()).to_wire(call.name), "tool_call_id": f"call{self._calls:05}"}
        self._calls += 1
        is_text = isinstance(call.arguments, str)
        arguments = call.arguments if is_text else json.dumps(call.arguments or {}, ensure_ascii=False)
        reply.append({"part_kind": "tool-call", **names, "args": arguments})
        result = {"part_kind": "tool-return", **names, "content": _NO_RESULT, "outcome": "failed"}
        self._results.append(result)
        self._open.setdefault(call.id, []).append(result)


def _write_content(content: Content) -> str | list[Any]:
    if len(content) == 1 and isinstance(content[0], str):
        return content[0]
    return [item if isinstance(item, str) else _write_image(item) for item in content]


def _write_image(image: Image) -> dict[str, str]:
    media_type = header.media_type if (header := read_header(image.data)) else image.media_type
    return {"kind": "binary", "media_type": media_type, "data": urlsafe_b64encode(image.data).decode()}
