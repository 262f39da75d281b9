"""One streamed request to a model, through pydantic-ai's model layer.

The request runs in the background, while the step's thread waits and passes on what has arrived.
"""

import json
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast
from uuid import uuid4

from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.native_tools import CodeExecutionTool, WebFetchTool, WebSearchTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from toolcell.models.deltas import delta_of
from toolcell.models.exchange import ChatRequest, Delta, Ending, Fault, Reply, RequestedCall
from toolcell.models.faults import classify, may_be_about_images
from toolcell.models.history import History
from toolcell.models.images import images_of
from toolcell.models.overflow import WINDOW_FILLED
from toolcell.models.shared import model_for, run_in_background
from toolcell.models.specs import LOOP_SETTINGS, MAX_REQUEST_SECONDS, provider_of
from toolcell.models.usage import usage_of, usage_so_far
from toolcell.schemas.names import ToolNames
from toolcell.schemas.portable import portable
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import Usage

BATCH_SECONDS = 0.05

_HOSTED_TOOLS = {"web_search": WebSearchTool, "web_fetch": WebFetchTool, "code_execution": CodeExecutionTool}
_MALFORMED = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")
# pydantic-ai takes these providers' streams for complete even if they stop before giving a finish reason.
_UNCHECKED_STREAMS = ("bedrock", "cohere", "groq", "huggingface", "mistral", "xai")


class Exchange:
    """A request in flight. Its reply is added to the history."""

    def __init__(self, request: ChatRequest, history: History) -> None:
        self._request = request
        self._history = history
        self._names = ToolNames([tool.name for tool in request.tools])
        self._deltas: deque[Delta] = deque()
        self._ended = threading.Event()
        self._streamed: StreamedResponse | None = None
        self._response: Future[ai.ModelResponse]
        try:
            self._response = run_in_background(self._ask(model_for(request.model)))
        except Exception as error:
            self._response = Future()
            self._response.set_exception(error)
        self._response.add_done_callback(lambda _: self._ended.set())

    def cancel(self) -> None:
        self._response.cancel()

    def wait(self) -> bool:
        """Let a batch of deltas gather. False as soon as the request has ended."""
        return not self._ended.wait(BATCH_SECONDS)

    def take_deltas(self) -> list[Delta]:
        return [self._deltas.popleft() for _ in range(len(self._deltas))]

    def usage_so_far(self) -> Usage:
        return usage_so_far(self._streamed, self._request)

    def outcome(self) -> Reply | Fault:
        try:
            response = self._response.result()
            ending, detail = _ending(response)
        except Exception as error:
            outcome, usage = classify(error, self._request), self.usage_so_far()
            return replace(outcome, usage=usage) if usage.requests else outcome
        calls = [
            RequestedCall(self._names.from_wire(call.tool_name), _argument_text(call))
            for call in response.tool_calls
        ]
        self._repair_calls(response)
        self._history.add_reply(response)
        is_calling = calls and ending is Ending.COMPLETE
        return Reply(
            ending,
            text=response.text or "",
            calls=calls,
            usage=usage_of(response, self._request),
            detail=detail,
            finish_reason="tool_call" if is_calling else response.finish_reason or "stop",
            model=response.model_name,
            id=response.provider_response_id,
            overflow=detail == WINDOW_FILLED,
        )

    def content(self) -> dict[str, object]:
        """For a span. Only the new messages: the whole history at each step would grow with its square."""
        describe = InstrumentationSettings(include_binary_content=False).messages_to_otel_messages
        request, added = self._request, self._history.added
        return {
            "input.messages": describe([message for message in added if message.kind == "request"]),
            "output.messages": describe([message for message in added if message.kind == "response"]),
            "system_instructions": request.instructions
            and [{"type": "text", "content": request.instructions}],
            "tool.definitions": [{"type": "function", "name": tool.name} for tool in request.tools],
        }

    async def _ask(self, model: Model) -> ai.ModelResponse:
        """If the provider refuses a request with images, ask again without the newest, then without any.

        Only the provider can tell that an image's pixels are damaged, or that its model cannot see.
        """
        sees_images = self._request.settings.get("images", model.profile.get("supports_image_input", True))
        binds_thinking = bool(model.profile.get("anthropic_binds_thinking_blocks"))
        while True:
            messages = self._history.for_provider(
                model.system, self._request.model.name, sees_images, binds_thinking
            )
            try:
                return await self._stream(model, messages)
            except ModelHTTPError as error:
                if not (may_be_about_images(error) and any(map(images_of, messages))):
                    raise
                self._history.note_refused_images(self._request.model.name)

    async def _stream(self, model: Model, messages: list[ai.ModelMessage]) -> ai.ModelResponse:
        async with model_request_stream(
            model,
            messages,
            model_settings=self._settings(model),
            model_request_parameters=self._parameters(model),
            instrument=False,
        ) as stream:
            self._streamed, has_text = stream, False
            async for event in stream:
                if delta := delta_of(event, has_text):
                    self._deltas.append(delta)
                    has_text = has_text or delta[0] == "text"
            return stream.get()

    def _settings(self, model: Model) -> ModelSettings:
        request = self._request
        settings = {name: value for name, value in request.settings.items() if name not in LOOP_SETTINGS}
        if "max_retries" not in model.unsupported_settings:
            settings["max_retries"] = 0  # The ledger retries instead, so that no thread waits.
        # An SDK's own timeout starts again at each chunk, so pings or endless text would outlast it.
        settings["request_timeout"] = settings.get("timeout", MAX_REQUEST_SECONDS)
        # Only Claude must be told to cache. That costs extra, so it pays only if a tool call can follow.
        if _is_claude(model) and not all(tool.is_output for tool in request.tools):
            settings.setdefault("cache", True)
        if request.tool_choice in ("required", "none"):
            settings["tool_choice"] = request.tool_choice
        elif request.tool_choice != "auto":
            settings["tool_choice"] = [self._names.to_wire(request.tool_choice)]
        return cast(ModelSettings, settings)

    def _parameters(self, model: Model) -> ModelRequestParameters:
        request = self._request
        for name in request.hosted_tools:
            if _HOSTED_TOOLS[name] not in model.profile.get("supported_native_tools", ()):
                raise UsageError(
                    f"This model has no hosted tool {name!r}. Remove it, or use a model that has."
                )
        keep_references = provider_of(request.model).reads_references
        tools = [
            ToolDefinition(
                name=self._names.to_wire(tool.name),
                description=tool.description,
                parameters_json_schema=portable(tool.parameters, keep_references=keep_references),
                strict=False,  # Strict mode would close free-form objects.
            )
            for tool in request.tools
        ]
        return ModelRequestParameters(
            function_tools=tools,
            native_tools=[_HOSTED_TOOLS[name]() for name in request.hosted_tools],
            instruction_parts=[ai.InstructionPart(request.instructions)] if request.instructions else [],
        )

    def _repair_calls(self, response: ai.ModelResponse) -> None:
        """Give the calls names and ids that the provider will accept in the next request."""
        seen: set[str] = set()
        for call in response.tool_calls:
            call.tool_name = self._names.to_wire(call.tool_name)
            if not call.tool_call_id or call.tool_call_id in seen:
                call.tool_call_id = f"call_{uuid4().hex[:24]}"
            seen.add(call.tool_call_id)


def _ending(response: ai.ModelResponse) -> tuple[Ending, str]:
    details: dict[str, Any] = response.provider_details or {}
    reason = str(details.get("block_reason") or details.get("finish_reason") or response.finish_reason or "")
    if response.state == "suspended":
        return Ending.PAUSED, reason
    if response.state != "complete" or (response.provider_name in _UNCHECKED_STREAMS and not reason):
        raise ModelAPIError(response.model_name or "", "The reply's stream ended early.")
    if "malformed_call" in details or reason in _MALFORMED:
        return Ending.MALFORMED, str(details.get("malformed_call", reason))
    match response.finish_reason:
        case "length":
            return Ending.TRUNCATED, reason
        case "content_filter":
            return Ending.BLOCKED, str(
                details.get("refusal") or details.get("block_reason_message") or reason
            )
        case "error":
            raise ModelAPIError(response.model_name or "", f"The reply ended with {reason}.")
    return Ending.COMPLETE, reason


def _is_claude(model: Model) -> bool:
    if model.system == "openrouter":
        return model.model_name.removeprefix("~").startswith("anthropic/")
    return model.canonical_system == "anthropic"


def _argument_text(call: ai.ToolCallPart) -> str:
    return call.args if isinstance(call.args, str) else json.dumps(call.args or {}, ensure_ascii=False)
