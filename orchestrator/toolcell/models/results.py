"""Rewrites failed and blank results of tools into the form that each provider takes."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart


def adapt_results(message: ModelMessage, provider: str) -> ModelMessage:
    if not (isinstance(message, ModelRequest) and any(map(_needs_adapting, message.parts))):
        return message
    return ModelRequest(
        [_adapt(part, provider) if isinstance(part, ToolReturnPart) else part for part in message.parts]
    )


def _needs_adapting(part: object) -> bool:
    return isinstance(part, ToolReturnPart) and (
        part.outcome == "failed" or any(map(_is_blank, _items(part)))
    )


def _items(part: ToolReturnPart) -> list[Any]:
    return part.content if isinstance(part.content, list) else [part.content]


def _is_blank(item: object) -> bool:
    return isinstance(item, str) and not item.strip()


def _adapt(part: ToolReturnPart, provider: str) -> ToolReturnPart:
    if provider in ("anthropic", "bedrock") and any(map(_is_blank, _items(part))):  # They take no blank text.
        images = [item for item in _items(part) if not _is_blank(item)]
        return replace(part, content=images or "[The result is empty.]")
    # A failure's text is `{"error": ...}` already, and pydantic-ai would wrap it in that again.
    # Anthropic has a flag instead, and Gemini takes an object.
    if part.outcome != "failed" or provider == "anthropic":
        return part
    if provider not in ("google", "google-cloud"):
        return replace(part, outcome="success")
    with suppress(ValueError, TypeError):  # A text that was cut is no longer JSON.
        return replace(part, outcome="success", content=json.loads(part.content))  # type: ignore[arg-type]
    return part
