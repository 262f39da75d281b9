"""Reads one message of an imported history: in the form of pydantic-ai, of OpenAI or of Anthropic.

A history is untrusted, so only its texts, images, calls and results are read, and all else is left behind.
Links and uploaded files would be fetched with the operator's access. Ids and signatures name things in some
account at a provider, which may be another tenant's, or one that the operator's key cannot open.
"""

import json
from base64 import b64decode
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolcell_proto.calls import Image
from toolcell_proto.errors import UsageError

Content = list[str | Image]

# Kinds that are skipped, by prefix: reasoning, a provider's hosted tools, and pydantic-ai's own notes.
_LEFT_OUT = (
    *("thinking", "redacted_thinking", "reasoning", "builtin-", "server_tool_use", "web_search", "web_fetch"),
    *("code_execution", "bash_code_execution", "text_editor_code_execution"),
    *("code_interpreter", "file_search"),
    *("cache-point", "capability", "instruction-", "model-settings-", "retry-feedback", "tool-availability-"),
)


class Instructions(NamedTuple):
    text: str


class Question(NamedTuple):
    content: Content


class Answer(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Any


class ToolResult(NamedTuple):
    id: str
    content: Content
    failed: bool = False


Part = Instructions | Question | Answer | ToolCall | ToolResult


def read_message(message: Any) -> Iterator[Part]:
    """A UsageError's text continues a sentence that begins with `history[N]`."""
    match message:
        case {"kind": "request" | "response", "parts": list(parts)}:
            for part in parts:
                yield from _read_part(part)
        case {"role": "system" | "developer", "content": content}:
            yield Instructions(_only_text(content))
        case {"role": "user", "content": content}:
            blocks = _as_list(content)
            yield from (_read_result_block(block) for block in blocks if _kind(block) == "tool_result")
            yield Question(_read_content([block for block in blocks if _kind(block) != "tool_result"]))
        case {"role": "assistant"} if _is_readable_reply(message):
            blocks = _as_list(message.get("content") or message.get("refusal"))
            yield Answer(_only_text([block for block in blocks if _kind(block) != "tool_use"]))
            calls = [block for block in blocks if _kind(block) == "tool_use"]
            yield from map(_read_call, [*calls, *_as_list(message.get("tool_calls"))])
        case {"role": "tool", "tool_call_id": str(id), "content": content}:
            yield ToolResult(id, _read_result(content))
        case {"type": "function_call"}:
            yield _read_call(message)
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            yield ToolResult(id, _read_result(output))
        case {"type": str(kind)} if kind.startswith(_LEFT_OUT):
            pass
        case _:
            raise UsageError(
                'is neither one of result.messages nor {"role": ..., "content": ...}. '
                'The roles are "user", "assistant", and "tool" with a "tool_call_id".'
            )


def _is_readable_reply(message: dict[str, Any]) -> bool:
    """Other formats keep what was said under these keys, at times beside a `content` of None."""
    has_more = any(map(message.get, ("function_call", "parts", "text", "audio")))
    return bool(message.keys() & {"content", "refusal", "tool_calls"}) and not has_more


def _read_part(part: Any) -> Iterator[Part]:
    match part:
        case {"part_kind": "system-prompt", "content": str(text)}:
            yield Instructions(text)
        case {"part_kind": "user-prompt", "content": content}:
            yield Question(_read_content(content))
        case {"part_kind": "text" | "compaction", "content": str(text)}:
            yield Answer(text)
        case {"part_kind": "tool-call", "tool_call_id": str(id), "tool_name": str(name)}:
            yield ToolCall(id, name, part.get("args"))
        case {"part_kind": "tool-return", "tool_call_id": str(id), "content": content}:
            yield ToolResult(id, _read_result(content), part.get("outcome", "success") != "success")
        case {"part_kind": "retry-prompt", "tool_name": str(), "tool_call_id": str(id), "content": content}:
            yield ToolResult(id, _read_result(content), failed=True)
        case _ if not _kind(part).startswith((*_LEFT_OUT, "retry-prompt")):
            raise UsageError(f"has a part of the kind {_kind(part)!r:.60} that cannot be read. Remove it.")


def _read_call(call: Any) -> ToolCall:
    match call:
        case {"id": str(id), "function": {"name": str(name)} as function}:
            return ToolCall(id, name, function.get("arguments"))
        case {"call_id": str(id), "name": str(name)} | {"id": str(id), "name": str(name)}:
            return ToolCall(id, name, call.get("input", call.get("arguments")))
    raise UsageError("has a tool call with no id or no name. Give it both.")


def _read_result_block(block: dict[str, Any]) -> ToolResult:
    content = _read_result(block.get("content", ""))
    return ToolResult(str(block.get("tool_use_id")), content, block.get("is_error") is True)


def _read_result(content: Any) -> Content:
    """Whatever is not an image becomes text, so a link in it stays a few words."""
    items = _as_list(content)
    images = [image for image in map(_read_image, items) if image]
    texts = [_read_text(item) for item in items if not _is_inline(item)]
    has_blocks = bool(images) or any(_kind(item).endswith("text") for item in items)
    if isinstance(content, str) or (has_blocks and None not in texts):
        return ["\n".join(filter(None, texts)), *images]
    data = [item for item in items if not _is_inline(item)] if images else content
    return [json.dumps(data, ensure_ascii=False), *images]


def _read_content(content: Any) -> Content:
    read: Content = []
    for item in _as_list(content):
        if (found := _read_image(item) or _read_text(item)) is not None:
            read.append(found)
        elif not _kind(item).startswith(_LEFT_OUT):
            raise UsageError(
                f"has content of the kind {_kind(item)!r:.60}. Only text and images can be imported, and no "
                "link or uploaded file is fetched. Give an image's own bytes, and other files in files=."
            )
    return [item for item in read if isinstance(item, Image) or item.strip()]


def _only_text(content: Any) -> str:
    texts = [item for item in _read_content(content) if isinstance(item, str)]
    return "\n\n".join(texts)


def _read_text(item: Any) -> str | None:
    match item:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
            | {"kind": "text-content" | "structured-content", "content": str(text)}
        ):
            return text
    return None


def _inline_data(item: Any) -> str | None:
    match item:
        case {"data": str(data), "media_type": str(media_type)} if media_type.startswith("image/"):
            return data
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return data
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:image/"):
            return url.partition(",")[2]
    return None


def _is_inline(item: Any) -> bool:
    return _inline_data(item) is not None


def _read_image(item: Any) -> Image | None:
    """A damaged one is kept, as a tool's is: the model gets a note in its place."""
    if (data := _inline_data(item)) is None:
        return None
    try:
        return Image(data=b64decode(data + "==", altchars="-_"))
    except ValueError:
        raise UsageError("has an image that is not in base64.") from None


def _kind(item: Any) -> str:
    if not isinstance(item, dict):
        return type(item).__name__
    return str(item.get("part_kind") or item.get("kind") or item.get("type") or "dict")


def _as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if content is None else [content]
