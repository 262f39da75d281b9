"""A streamed reply whose calls are read out of its text. Nothing but the model's new text is ever parsed."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse

from toolcell.formats import Delta, StreamParser


def offered_tools(parameters: ModelRequestParameters) -> list[dict[str, object]]:
    return [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
        for tool in parameters.function_tools
    ]


@dataclass(kw_only=True)
class ParsedStream(StreamedResponse):
    """pydantic-ai documents `_get_event_iterator`, `_parts_manager` and `_usage` for use by subclasses."""

    model: Model
    parser: StreamParser
    server_parts: list[ai.ModelResponsePart] = field(default_factory=list, init=False)
    """Reasoning and calls that the server had set apart itself."""
    _started: datetime = field(default_factory=lambda: datetime.now(UTC), init=False)

    @abstractmethod
    def _read_server(self) -> AsyncIterator[Delta]:
        """Yield the unparsed text as it comes, and set the usage and the finish reason."""

    async def _get_event_iterator(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
        async for raw in self._read_server():
            parsed = self.parser.feed(raw.content)
            for event in self._events(replace(parsed, reasoning=raw.reasoning + parsed.reasoning)):
                yield event
        if self.parser.ended and self.finish_reason == "length":
            self.finish_reason = "stop"  # The reply had ended, and only text after it was cut off.
        for event in self._events(self.parser.close()):
            yield event
        if problem := self.parser.result.problem:
            self.provider_details = {**(self.provider_details or {}), "malformed_call": problem}

    def _events(self, delta: Delta) -> Iterator[ai.ModelResponseStreamEvent]:
        if delta.reasoning:
            yield from self._parts_manager.handle_thinking_delta(vendor_part_id=0, content=delta.reasoning)
        if delta.content:
            yield from self._parts_manager.handle_text_delta(vendor_part_id=1, content=delta.content)

    def get(self) -> ai.ModelResponse:
        """The parser's result replaces the streamed parts, since a late `</think>` makes text reasoning."""
        response = super().get()
        if not self.parser.ended:
            return response
        result = self.parser.result
        parts: list[ai.ModelResponsePart] = [ai.ThinkingPart(result.reasoning)] if result.reasoning else []
        parts += [ai.TextPart(result.content)] if result.content else []
        # A server may parse a call and leave it in the text as well. It must not run twice.
        known = [(p.tool_name, p.args_as_dict()) for p in self.server_parts if isinstance(p, ai.ToolCallPart)]
        calls = [call for call in result.calls if (call.name, call.arguments) not in known]
        parts += [*self.server_parts, *(ai.ToolCallPart(call.name, call.arguments) for call in calls)]
        return replace(response, parts=parts)

    @property
    def model_name(self) -> str:
        return self.model.model_name

    @property
    def provider_name(self) -> str:
        return self.model.system

    @property
    def provider_url(self) -> str | None:
        return self.model.base_url

    @property
    def timestamp(self) -> datetime:
        return self._started
