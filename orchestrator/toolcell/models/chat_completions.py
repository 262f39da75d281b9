"""A Chat Completions model that reads streamed calls however a compatible server splits them up.

OpenAI gives each call its own `index`, and its id and name once. Other servers give every call the same
index or none, leave out ids, or repeat the id and the name in each piece.
"""

import json
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from openai.types.chat import ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import (
    Choice,
    ChoiceDelta,
    ChoiceDeltaToolCall,
    ChoiceDeltaToolCallFunction,
)
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse


class ChatCompletionsModel(OpenAIChatModel):
    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        return _Stream


class _Stream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        """Take the calls' pieces out of the stream, and send the whole calls after its last chunk."""
        assembler = _CallAssembler([tool.name for tool in self.model_request_parameters.function_tools])
        async for chunk in super().validate_chunks():
            if chunk.choices and (delta := chunk.choices[0].delta):
                for piece in delta.tool_calls or ():
                    assembler.add(piece)
                delta.tool_calls = None
            yield chunk
        if calls := assembler.whole_calls():
            choice = Choice(index=0, delta=ChoiceDelta(tool_calls=calls))
            yield chunk.model_copy(update={"choices": [choice], "usage": None})


@dataclass
class _Call:
    first_piece: ChoiceDeltaToolCall
    """Kept for its index, and for the fields that a server adds, such as a signature."""
    id: str | None
    name: str = ""
    arguments: str = ""
    name_was_repeated: bool = False
    """The server has sent the name again since the last piece of the arguments."""

    @property
    def is_complete(self) -> bool:
        return self.arguments.rstrip().endswith("}") and self.normal_arguments is not None

    @property
    def normal_arguments(self) -> str | None:
        """The same text however the JSON object is spaced and ordered. None if it is not one."""
        try:
            value = json.loads(self.arguments)
        except ValueError:
            return None
        return json.dumps(value, sort_keys=True) if isinstance(value, dict) else None


class _CallAssembler:
    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._calls: list[_Call] = []

    def add(self, piece: ChoiceDeltaToolCall) -> None:
        function = piece.function or ChoiceDeltaToolCallFunction()
        name, given = function.name or "", function.arguments or ""
        arguments = given if isinstance(given, str) else json.dumps(given)
        if not (piece.id or name or arguments):
            return
        call = self._latest_call(piece, name)
        if call is None or self._is_another_call(call, piece.id, name):
            self._calls.append(_Call(piece, piece.id, name, arguments))
            return
        call.id = call.id or piece.id
        if name == call.name:
            call.name_was_repeated = True
        else:
            call.name += name
        if not (arguments.lstrip().startswith("{") and call.is_complete):
            call.arguments += arguments
        elif call.name_was_repeated and not (call.id and "{}" in (call.arguments, arguments)):
            self._calls.append(_Call(piece, call.id, call.name, arguments))  # The same tool again.
        elif call.arguments == "{}":  # It was a placeholder.
            call.arguments = arguments
        elif arguments not in ("{}", call.arguments):
            call.arguments += arguments
        call.name_was_repeated &= not arguments

    def whole_calls(self) -> list[ChoiceDeltaToolCall]:
        # A server may send a whole call again at the end, under its id. It must not run twice.
        distinct: dict[object, _Call] = {}
        for position, call in enumerate(self._calls):
            distinct.setdefault(
                (call.id or position, call.name, call.normal_arguments or call.arguments), call
            )
        whole = []
        for index, call in enumerate(distinct.values()):
            arguments = "{}" if call.arguments.strip() in ("", "null") else call.arguments
            function = ChoiceDeltaToolCallFunction(name=call.name, arguments=arguments)
            whole.append(
                call.first_piece.model_copy(update={"index": index, "id": call.id, "function": function})
            )
        return whole

    def _latest_call(self, piece: ChoiceDeltaToolCall, name: str) -> _Call | None:
        """The call that the piece would continue."""
        calls = [call for call in self._calls if piece.index in (None, call.first_piece.index)]
        if not calls and not name:  # Some servers count pieces instead of calls.
            calls = [call for call in self._calls if not piece.id or call.id == piece.id]
        calls = [call for call in calls if piece.id and call.id == piece.id] or calls
        return calls[-1] if calls else None

    def _is_another_call(self, call: _Call, call_id: str | None, name: str) -> bool:
        if call_id and call.id and call_id != call.id:
            return bool(name) or call.is_complete  # Some servers make up an id for each piece.
        if not name or not call.name or name == call.name:
            return False
        # With no arguments yet, this may be the rest of a name that comes in pieces.
        is_whole_name = call.name in self._tool_names and call.name + name not in self._tool_names
        return bool(call.arguments) or is_whole_name
