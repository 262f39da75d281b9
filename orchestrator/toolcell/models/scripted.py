"""Plays a `ScriptedModel`'s script, through the same path as any provider's reply."""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart, UserPromptPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from toolcell.models.script import MAX_PARTS, fill, fill_text
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec

# A script comes from a caller and runs in the orchestrator, outside any sandbox, so it is bounded.
MAX_DELAY_SECONDS = 600
MAX_QUOTED_CHARS = 16_000_000


def build(spec: ModelSpec) -> Model:
    steps, delay = spec.options.get("steps"), spec.options.get("delay", 0)
    if not steps:
        raise UsageError("A scripted model needs a script. Make it with toolcell.ScriptedModel.")
    if not 0 <= delay <= MAX_DELAY_SECONDS:
        raise UsageError(f"A scripted model's delay must be from 0 to {MAX_DELAY_SECONDS} seconds.")
    if max(map(len, steps)) > MAX_PARTS:
        raise UsageError(f"A scripted step may have at most {MAX_PARTS} texts and calls.")
    # The name tells this script's replies from those of other models earlier in the conversation.
    name = f"script-{hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:8]}"

    async def play(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
        played = sum(
            isinstance(message, ModelResponse) and message.model_name == name for message in messages
        )
        pieces = list(_pieces(steps[played % len(steps)], messages, by_word=bool(delay))) or [""]
        for piece in pieces:
            if delay:
                await asyncio.sleep(delay / len(pieces))
            yield piece

    return FunctionModel(stream_function=play, model_name=name)


def _pieces(
    step: list[dict[str, Any]], messages: list[ModelMessage], by_word: bool
) -> Iterator[str | DeltaToolCalls]:
    parts = [part for message in messages for part in message.parts]
    said = next(part.content for part in reversed(parts) if isinstance(part, UserPromptPart))
    prompt = said if isinstance(said, str) else "\n\n".join(item for item in said if isinstance(item, str))
    results = [str(part.content_items()[0]) for part in parts if isinstance(part, ToolReturnPart)]
    if json.dumps(step).count("{{") * max(map(len, [prompt, *results])) > MAX_QUOTED_CHARS:
        raise UsageError(f"A scripted step may quote at most {MAX_QUOTED_CHARS:,} characters.")
    for position, part in enumerate(step):
        if "text" in part:
            text = fill_text(part["text"], prompt, results)
            yield from (
                re.split(r"(?<=\s)(?=\S)", text, maxsplit=MAX_PARTS // len(step)) if by_word else [text]
            )
        else:
            given = part["arguments"]
            is_text = isinstance(given, str)
            text = fill_text(given, prompt, results) if is_text else json.dumps(fill(given, prompt, results))
            yield {position: DeltaToolCall(part["tool"], text)}
