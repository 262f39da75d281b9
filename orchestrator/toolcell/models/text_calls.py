"""Wraps a chat model, and finds the calls that its server left in the text."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from toolcell.formats import Delta, StreamParser
from toolcell.models.deltas import delta_of
from toolcell.models.local import parser_options
from toolcell.models.parsed_stream import ParsedStream, offered_tools
from toolcell_proto.jobs import ModelSpec


class TextCallsModel(WrapperModel):
    def __init__(self, wrapped: Model, spec: ModelSpec) -> None:
        super().__init__(wrapped)
        self._parser_options = parser_options(spec)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parser = StreamParser(offered_tools(model_request_parameters), *self._parser_options)
        async with self.wrapped.request_stream(messages, model_settings, model_request_parameters) as chat:
            yield _ChatStream(model_request_parameters, model=self, parser=parser, chat=chat)


@dataclass(kw_only=True)
class _ChatStream(ParsedStream):
    chat: StreamedResponse

    async def _read_server(self) -> AsyncIterator[Delta]:
        async for event in self.chat:
            if delta := delta_of(event, has_text=False):
                kind, text = delta
                yield Delta(text, "") if kind == "text" else Delta("", text)
        response = self.chat.get()
        self.server_parts = [part for part in response.parts if not isinstance(part, ai.TextPart)]
        self._usage, self.state, self.finish_reason = response.usage, response.state, response.finish_reason
        self.provider_details = response.provider_details
        self.provider_response_id = response.provider_response_id
