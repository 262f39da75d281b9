"""The text and the thinking in the events of pydantic-ai's streams."""

from pydantic_ai import messages as ai

from toolcell.models.exchange import Delta


def delta_of(event: ai.ModelResponseStreamEvent, has_text: bool) -> Delta | None:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text), previous_part_kind=previous):
            # The reply's whole text has a blank line wherever something else came between its parts.
            text = f"\n\n{text}" if has_text and previous != "text" else text
            return ("text", text) if text else None
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)) if text:
            return "text", text
        case ai.PartStartEvent(part=ai.ThinkingPart(content=thought)) if thought:
            return "thinking", thought
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=str() as thought)) if thought:
            return "thinking", thought
    return None
