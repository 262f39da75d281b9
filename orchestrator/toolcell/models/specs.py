"""What can be checked of a model's name and settings without importing an SDK."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from toolcell.models.catalog import PROVIDERS, WITHHELD, Provider
from toolcell.schemas.names import suggest
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec

MAX_NAME_LENGTH = 256
MAX_REQUEST_SECONDS = 3600

HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution")

_Types = dict[str, type | tuple[type, ...]]
SAMPLING_SETTINGS: _Types = {
    "max_tokens": int,
    "temperature": (int, float),
    "top_p": (int, float),
    "top_k": int,
    "seed": int,
    "presence_penalty": (int, float),
    "frequency_penalty": (int, float),
}
# An allow-list. pydantic-ai's other settings include raw headers and the ids of stored conversations and
# files, through which a job could reach the operator's account.
MODEL_SETTINGS: _Types = {
    **SAMPLING_SETTINGS,
    "stop_sequences": (list, tuple),
    "parallel_tool_calls": bool,
    "thinking": (bool, str),
    "cache": (bool, str),
    "timeout": (int, float),
    "max_result_chars": int,
    "images": bool,
}
LOOP_SETTINGS = ("max_result_chars", "images")  # These shape the history, and no provider is sent them.

_SETTING_WORDS = {
    "thinking": ("minimal", "low", "medium", "high", "xhigh", "max"),
    "cache": ("5m", "30m", "1h", "12h"),
}
# Some SDKs put the name in a URL, or take it for one. Other names could send the operator's key elsewhere.
_PLAIN_NAME = re.compile(r"(?!.*(\.\.|//))[\w@~][\w./@:+-]*")
# These providers put the name in a URL's path, where these characters would choose another route.
_FORBIDDEN_IN_NAME = {"gcp.gemini": ":", "gcp.vertex_ai": ":", "azure.ai.openai": ":/"}
# An ARN, a Vertex resource and an OpenRouter preset each choose something in an account.
_RESOURCE = re.compile(r"(bedrock[\w-]*:arn:|google-cloud:projects/|openrouter:.*@preset/)", re.IGNORECASE)
# The provider that someone who wrote one of these words probably meant.
_MEANT = {
    "gemini": "google",
    "gpt": "openai",
    "claude": "anthropic",
    "vertex": "google-cloud",
    "aws": "bedrock",
}


class HasSpec(Protocol):
    @property
    def spec(self) -> ModelSpec: ...


def to_model_spec(model: str | ModelSpec | HasSpec) -> ModelSpec:
    spec = ModelSpec(name=model.strip()) if isinstance(model, str) else getattr(model, "spec", model)
    if not isinstance(spec, ModelSpec):
        raise UsageError(
            f'A model is a "PROVIDER:MODEL" name or a ScriptedModel, not {type(model).__name__}.'
        )
    provider_of(spec)
    return spec


def provider_of(spec: ModelSpec) -> Provider:
    if len(spec.name) > MAX_NAME_LENGTH:
        raise UsageError(f"A model's name has at most {MAX_NAME_LENGTH} characters.")
    provider, colon, name = spec.name.partition(":")
    if provider in PROVIDERS and name:
        _check_name(name, provider)
        return PROVIDERS[provider]
    if provider in WITHHELD:
        raise UsageError(f"The provider {provider!r} cannot be used: {WITHHELD[provider]}.")
    guess = next((_MEANT[word] for word in reversed(provider.lower().split("-")) if word in _MEANT), None)
    if colon and name:
        hint = f"Did you mean {guess!r}?" if guess else suggest(provider, PROVIDERS)
        raise UsageError(f"There is no model provider {provider!r}. {hint}")
    example = f"{guess}:{spec.name}" if guess and not colon else "google:gemini-3.8-flash"
    raise UsageError(f"Name the model as PROVIDER:MODEL, such as {example!r}, not {spec.name!r}.")


def _check_name(name: str, provider: str) -> None:
    entry = PROVIDERS[provider]
    if entry.otel_name in ("openai", "anthropic", "scripted") or (entry.needs_url and not entry.needs_key):
        return  # The name goes only in the body, and a self-hosted model's may be any path.
    if not _PLAIN_NAME.fullmatch(name) or set(name) & set(_FORBIDDEN_IN_NAME.get(entry.otel_name, "")):
        raise UsageError(f"{name!r} cannot be a model's name at {provider.capitalize()}.")


def names_resource(model: str) -> bool:
    return bool(_RESOURCE.match(model.removeprefix("gateway/")))


def provider_name(spec: ModelSpec) -> str:
    return spec.name.partition(":")[0]


def model_name(spec: ModelSpec) -> str:
    """The name that the provider knows."""
    return spec.name.partition(":")[2]


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name not in MODEL_SETTINGS:
            raise UsageError(
                f"{name!r} is not a model setting that a job may give. {suggest(name, MODEL_SETTINGS)}"
            )
        if not _fits(value, MODEL_SETTINGS[name]):
            raise UsageError(f"The model setting {name!r} cannot be {value!r}.")
        if isinstance(value, str) and value not in (words := _SETTING_WORDS[name]):
            raise UsageError(f"The model setting {name!r} cannot be {value!r}. {suggest(value, words)}")
        if name in ("max_tokens", "timeout", "max_result_chars") and not settings[name] > 0:
            raise UsageError(f"The model setting {name!r} must be above zero.")
    if settings.get("timeout", 0) > MAX_REQUEST_SECONDS:
        raise UsageError(f"The model setting 'timeout' can be at most {MAX_REQUEST_SECONDS} seconds.")


def _fits(value: object, types: type | tuple[type, ...]) -> bool:
    if isinstance(value, bool):  # To Python it is an int too.
        return bool in (types if isinstance(types, tuple) else (types,))
    return isinstance(value, types) and not (isinstance(value, float) and not math.isfinite(value))


def check_hosted_tools(names: Iterable[str]) -> None:
    for name in names:
        if name not in HOSTED_TOOLS:
            raise UsageError(f"There is no hosted tool {name!r}. {suggest(name, HOSTED_TOOLS)}")
