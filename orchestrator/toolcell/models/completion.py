"""`completion:MODEL`: a server that only continues text, such as llama.cpp's or vLLM's `/v1/completions`.

A template is a program, so it comes from the operator or the operator's server and never from a job.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from openai import APIConnectionError, APIError, APIStatusError, AsyncOpenAI, AsyncStream, NotFoundError
from openai.types import Completion
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelAPIError, ModelConnectionError, ModelHTTPError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from toolcell.formats import Delta, StreamParser, stop_markers
from toolcell.formats.grammar import special_markers
from toolcell.formats.templates import TemplateError, load_template
from toolcell.models.catalog import variable
from toolcell.models.completion_prompt import call_schema, chat_messages, thinking_variables
from toolcell.models.parsed_stream import ParsedStream, offered_tools
from toolcell.models.providers import connect
from toolcell.models.specs import SAMPLING_SETTINGS, model_name
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec
from toolcell_runtime.home import expand_home

DEFAULT_MAX_TOKENS = 4096  # The protocol's own default is 16.
MAX_STOP_MARKERS = 4  # The protocol's limit. The parser ends the reply at the others.

_PROPS_SECONDS = 30
_SET_TEMPLATE = "Set COMPLETION_TEMPLATE to the path of the model's Jinja chat template"


def build(spec: ModelSpec) -> Model:
    if spec.options:
        raise UsageError(f"A completion model takes no options. {_SET_TEMPLATE} where the orchestrator runs.")
    if not variable("COMPLETION_BASE_URL"):
        raise UsageError(
            "Set COMPLETION_BASE_URL where the orchestrator runs, such as http://127.0.0.1:8080/v1."
        )
    return _CompletionModel(model_name(spec), connect("completion").client)


class _CompletionModel(Model):
    def __init__(self, name: str, client: AsyncOpenAI) -> None:
        super().__init__(profile=ModelProfile(supports_image_input=False, supported_native_tools=frozenset()))
        self._name = name
        self._server = client

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return "completion"

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        async with self.request_stream(messages, model_settings, model_request_parameters) as stream:
            async for _ in stream:
                pass
            return stream.get()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        settings: Mapping[str, Any] = model_settings or {}
        with _as_model_errors(self._name):
            source, eos_token = await self._find_template()
            # In a thread, since every model's requests share this event loop.
            body, parser = await asyncio.to_thread(
                _prepare, source, eos_token, messages, settings, model_request_parameters
            )
            chunks = await self._server.post(
                "/completions",
                body={"model": self._name, **body},
                options={"timeout": settings.get("timeout", self._server.timeout)},
                cast_to=Completion,
                stream=True,
                stream_cls=AsyncStream[Completion],
            )
        async with chunks:
            yield _CompletionStream(model_request_parameters, model=self, parser=parser, chunks=chunks)

    async def _find_template(self) -> tuple[str, str]:
        """The template and the end-of-sequence token. Not kept: the server may restart with another model."""
        if path := variable("COMPLETION_TEMPLATE"):
            try:
                return expand_home(path).read_text(encoding="utf-8-sig"), ""
            except (OSError, UnicodeError) as error:
                raise UsageError(f"The template cannot be read: {error}. {_SET_TEMPLATE}.") from None
        url = str(self._server.base_url).rstrip("/").removesuffix("/v1") + "/props"
        try:
            properties = await self._server.get(
                url, cast_to=object, options={"params": {"model": self._name}, "timeout": _PROPS_SECONDS}
            )
        except NotFoundError:
            properties = None
        if not isinstance(properties, dict) or not properties.get("chat_template"):
            raise UsageError(f"The server does not give its chat template. {_SET_TEMPLATE}.")
        return properties["chat_template"], properties.get("eos_token") or ""


@contextmanager
def _as_model_errors(name: str) -> Iterator[None]:
    try:
        yield
    except APIStatusError as error:
        raise ModelHTTPError(error.status_code, name, error.body, headers=error.response.headers) from error
    except APIConnectionError as error:
        raise ModelConnectionError(name, error.message) from error
    except APIError as error:  # Inside the stream.
        raise ModelAPIError(name, error.message) from error


def _prepare(
    source: str,
    eos_token: str,
    history: list[ai.ModelMessage],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
) -> tuple[dict[str, Any], StreamParser]:
    """The request, and the parser for its reply."""
    tools, choice = offered_tools(parameters), settings.get("tool_choice", "auto")
    instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
    try:
        template = load_template(source)
        # With no `bos_token`: the server adds its own, and two of them harm a model.
        prompt = template.render(
            chat_messages(instructions, history),
            None if choice == "none" else tools,
            eos_token=eos_token,
            **thinking_variables(settings.get("thinking")),
        )
    except TemplateError as error:
        raise UsageError(str(error)) from None
    if not template.is_usable:
        raise UsageError(f"The template leaves out the user's words. {_SET_TEMPLATE}.")
    stops = [*settings.get("stop_sequences", ()), *stop_markers(template.format, eos_token)]
    body: dict[str, Any] = {
        "prompt": prompt,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": DEFAULT_MAX_TOKENS,
        **{name: settings[name] for name in SAMPLING_SETTINGS if name in settings},
        "stop": stops[:MAX_STOP_MARKERS],
        # Markers are often special tokens, which servers omit. The first field is llama.cpp's; then vLLM's.
        "preserved_tokens": sorted(special_markers(template.format)),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    if choice not in ("auto", "none"):
        schema = call_schema([tool for tool in tools if choice == "required" or tool["name"] in choice])
        body |= {"json_schema": schema, "structured_outputs": {"json": schema}}  # llama.cpp; vLLM.
        body["prompt"] = template.skip_to_answer(prompt)
    return body, StreamParser(tools, template.format, template.opens_reasoning(body["prompt"]))


@dataclass(kw_only=True)
class _CompletionStream(ParsedStream):
    chunks: AsyncStream[Completion]

    async def _read_server(self) -> AsyncIterator[Delta]:
        with _as_model_errors(self.model_name):
            async for chunk in self.chunks:
                if usage := chunk.usage:
                    self._usage = RequestUsage(
                        input_tokens=usage.prompt_tokens, output_tokens=usage.completion_tokens
                    )
                for choice in chunk.choices or ():
                    if choice.finish_reason:
                        self.finish_reason = "length" if choice.finish_reason == "length" else "stop"
                    yield Delta(choice.text or "", "")
        if self.finish_reason is None:
            raise ModelConnectionError(self.model_name, "The reply's stream ended early", phase="read")
