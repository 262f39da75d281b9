"""Builds pydantic-ai's model for a name. Keys and endpoints come only from this process's environment.

Each SDK is handed its key and its endpoint: left to find them itself, it may take another provider's.
"""

import inspect
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolcell.models.catalog import PROVIDERS, variable
from toolcell.models.specs import model_name, provider_name
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec

if TYPE_CHECKING:
    from httpx2 import Request
    from pydantic_ai.models import Model
    from pydantic_ai.providers import Provider

_ANY_SERVER = ("openai-chat", "llamacpp", "completion")  # Any server that speaks OpenAI's protocol.
_URL_PARAMETERS = ("base_url", "api_base", "azure_endpoint", "api_host")
_BEDROCK_CONNECTIONS = 1000  # The most that are kept for reuse. boto3 keeps 10, fewer than a role's slots.


def build(spec: ModelSpec) -> "Model":
    name = provider_name(spec)
    provider = connect(name)
    from pydantic_ai.models import infer_model

    model = infer_model(
        f"openai-chat:{model_name(spec)}" if name in (*_ANY_SERVER, "ollama") else spec.name,
        lambda _: provider,
    )
    if type(model).__name__ == "GoogleModel":  # Importing the class would import its SDK.
        from toolcell.models.gemini import GeminiModel

        return GeminiModel(model.model_name, provider=provider)
    return _with_checked_streams(model, provider) if PROVIDERS[name].extra == "openai" else model


def connect(name: str) -> "Provider[Any]":
    """The variables are checked before the SDK is imported, which takes seconds."""
    entry = PROVIDERS[name]
    key, url = entry.key, entry.url
    is_another_server = url and entry.url_variable == "OPENAI_BASE_URL"
    if not key and entry.needs_key and not is_another_server:
        raise _unset("a key", *entry.key_variables)
    if not url and entry.needs_url:
        raise _unset("its server's URL", entry.url_variable)
    try:
        return _shared_provider(name, key, url, **_cloud_options(name, key))
    except ImportError as error:
        raise UsageError(
            f'This model needs a package. Run `pip install "pydantic-ai-slim[{entry.extra}]"` '
            "where the orchestrator runs."
        ) from error


def _cloud_options(name: str, key: str | None) -> dict[str, str]:
    """A cloud's SDK finds the operator's credentials itself, once a region or a project has been set."""
    if name.startswith("bedrock"):
        if not (region := variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")):
            raise _unset("a region", "AWS_REGION")
        return {"region_name": region}
    if name == "google-cloud" and not key:
        # With no project, pydantic-ai would send Gemini's key to Vertex.
        if not (project := variable("GOOGLE_CLOUD_PROJECT")):
            raise _unset("a project or a key", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_API_KEY")
        return {"project": project}
    return {}


@cache
def _shared_provider(name: str, key: str | None, url: str | None, **options: Any) -> "Provider[Any]":
    """One for all of a provider's models, so that they share its connections."""
    from pydantic_ai.providers import infer_provider_class

    provider: Provider[Any]
    if PROVIDERS[name].extra == "openai":
        key = key or "none"  # Given no key at all, the SDK would send OpenAI's to this other server.
    if name == "bedrock" and not key and import_module("boto3").Session().get_credentials() is None:
        raise _unset("credentials", "AWS_BEARER_TOKEN_BEDROCK", "AWS_PROFILE", "AWS_ACCESS_KEY_ID")
    if name.startswith("gateway/"):
        from pydantic_ai.providers.gateway import gateway_provider

        provider = gateway_provider(name.removeprefix("gateway/"), api_key=key, base_url=url)
    elif name in _ANY_SERVER:
        from openai import AsyncOpenAI
        from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

        client = AsyncOpenAI(api_key=key, base_url=url, max_retries=0)
        provider = OpenAICompatibleProvider(name, openai_client=client)
    else:
        provider_type = infer_provider_class(name)
        offered = dict.fromkeys(_URL_PARAMETERS, url) | {"api_key": key, "token": key}
        taken = inspect.signature(provider_type.__init__).parameters
        if url and taken.keys().isdisjoint(_URL_PARAMETERS):  # The request would go to its usual host.
            raise UsageError(f"This provider's SDK takes no endpoint. Unset {PROVIDERS[name].url_variable}.")
        provider = provider_type(**{part: offered[part] for part in offered if part in taken}, **options)
    _restrict(provider.client, name, key)
    return provider


def _restrict(client: Any, name: str, key: str | None) -> None:
    """Turn off the retries and headers that an SDK adds itself, where no setting of a request can."""
    if name.removeprefix("gateway/") == "bedrock":
        client.meta.events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")
        # pydantic-ai builds the client, and has no option for its pool.
        client._endpoint.http_session._manager.connection_pool_kw["maxsize"] = _BEDROCK_CONNECTIONS
    elif PROVIDERS[name].extra == "openai" and PROVIDERS[name].url_variable != "OPENAI_BASE_URL":
        # Each copy of an OpenAI client reads the variables again, but all share this HTTP client.
        http = client if name == "cloudflare" else client._client
        http.event_hooks["request"].append(partial(_drop_openai_headers, key))


async def _drop_openai_headers(key: str | None, request: "Request") -> None:
    """OpenAI's SDK sends any server the headers that the operator has set for the account at OpenAI."""
    custom = [line.partition(":") for line in (variable("OPENAI_CUSTOM_HEADERS") or "").splitlines()]
    for name, _, value in custom:
        if request.headers.get(name := name.strip()) == value.strip():
            del request.headers[name]
            if name.lower() == "authorization":
                request.headers[name] = f"Bearer {key}"
    for name in ("OpenAI-Organization", "OpenAI-Project"):
        request.headers.pop(name, None)


def _with_checked_streams(model: "Model", provider: "Provider[Any]") -> "Model":
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile

    from toolcell.models.chat_completions import ChatCompletionsModel

    if not isinstance(model, OpenAIChatModel):
        return model
    # Without this, a stream that was cut in the middle of a call looks complete.
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    model_type = ChatCompletionsModel if type(model) is OpenAIChatModel else type(model)
    return model_type(model.model_name, provider=provider, profile=profile)


def _unset(what: str, *variables: str) -> UsageError:
    return UsageError(f"This model needs {what}. Set {' or '.join(variables)} where the orchestrator runs.")
