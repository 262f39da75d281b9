"""The providers that a job may name, and the operator's variables for each. It imports no SDK."""

import os
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Provider:
    otel_name: str
    """The provider's name in the OpenTelemetry conventions."""
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    default_url: str | None = None
    """Where a self-hosted server listens unless it is told otherwise."""
    needs_key: bool = True
    needs_url: bool = False
    extra: str = "openai"
    """The extra of pydantic-ai-slim that installs its SDK."""
    priced_as: str | None = None
    """Its name in the price library. Without one, only an endpoint that the library knows is priced."""
    reads_references: bool = False
    """Whether a `$ref` in a tool's schema is sure to reach the model with its definition."""
    builder: str = "toolcell.models.providers:build"
    """`module:function`, imported on first use. It takes a ModelSpec and returns a pydantic-ai model."""

    @property
    def key(self) -> str | None:
        return next(filter(None, map(variable, self.key_variables)), None)

    @property
    def url(self) -> str | None:
        return variable(self.url_variable) or self.default_url


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _hosted(name: str, *keys: str, url: str = "", extra: str = "openai") -> Provider:
    prefix = name.upper().replace("-", "_")
    return Provider(
        name, keys or (f"{prefix}_API_KEY",), url or f"{prefix}_BASE_URL", extra=extra, priced_as=name
    )


def _self_hosted(name: str, port: int | None = None) -> Provider:
    url = f"http://127.0.0.1:{port}/v1" if port else None
    return replace(_hosted(name), default_url=url, needs_key=False, needs_url=True, priced_as=None)


_GOOGLE = replace(
    _hosted("google", "GOOGLE_API_KEY", "GEMINI_API_KEY", url="GOOGLE_GEMINI_BASE_URL", extra="google"),
    otel_name="gcp.gemini",
    reads_references=True,
)
_OPENAI = replace(_hosted("openai"), reads_references=True)
_AZURE = replace(
    _hosted("azure", "AZURE_OPENAI_API_KEY", url="AZURE_OPENAI_ENDPOINT"),
    otel_name="azure.ai.openai",
    needs_url=True,
)
_BEDROCK = replace(
    _hosted("bedrock", "AWS_BEARER_TOKEN_BEDROCK", url="AWS_ENDPOINT_URL_BEDROCK_RUNTIME", extra="bedrock"),
    otel_name="aws.bedrock",
    needs_key=False,
)
_PLAIN = "cerebras crusoe deepseek fireworks meta moonshotai nebius openrouter otari ovhcloud sambanova"

PROVIDERS = {
    "google": _GOOGLE,
    "openai": _OPENAI,
    "anthropic": replace(_hosted("anthropic", extra="anthropic"), reads_references=True),
    "openai-chat": replace(_OPENAI, reads_references=False, priced_as=None),
    "openai-responses": _OPENAI,
    "google-interactions": _GOOGLE,
    "google-cloud": replace(
        _GOOGLE,
        otel_name="gcp.vertex_ai",
        key_variables=("GOOGLE_CLOUD_API_KEY",),
        url_variable="GOOGLE_VERTEX_BASE_URL",
        needs_key=False,
    ),
    "azure": _AZURE,
    "azure-responses": _AZURE,
    "bedrock": _BEDROCK,
    "bedrock-mantle": replace(_BEDROCK, url_variable="BEDROCK_MANTLE_BASE_URL", extra="bedrock-mantle"),
    **{name: _hosted(name) for name in (*_PLAIN.split(), "stav", "together", "zai")},
    "alibaba": _hosted("alibaba", "ALIBABA_API_KEY", "DASHSCOPE_API_KEY"),
    "cloudflare": _hosted("cloudflare", "CLOUDFLARE_API_TOKEN"),
    "cohere": _hosted("cohere", "CO_API_KEY", url="CO_BASE_URL", extra="cohere"),
    "github-copilot": _hosted("github-copilot"),
    "groq": _hosted("groq", extra="groq"),
    "heroku": _hosted("heroku", "HEROKU_INFERENCE_KEY", url="HEROKU_INFERENCE_URL"),
    "huggingface": _hosted("huggingface", "HF_TOKEN", extra="huggingface"),
    "mistral": replace(_hosted("mistral", extra="mistral"), otel_name="mistral_ai"),
    "snowflake": _hosted("snowflake", "SNOWFLAKE_TOKEN"),
    "vercel": _hosted("vercel", "VERCEL_AI_GATEWAY_API_KEY", "VERCEL_OIDC_TOKEN"),
    "xai": replace(_hosted("xai", url="XAI_API_HOST", extra="xai"), otel_name="x_ai"),
    "litellm": _self_hosted("litellm"),
    "ollama": _self_hosted("ollama", 11434),
    "vllm": _self_hosted("vllm", 8000),
    "llamacpp": replace(_self_hosted("llamacpp", 8080), otel_name="llama.cpp"),
    "completion": replace(_self_hosted("completion"), builder="toolcell.models.completion:build"),
    "scripted": Provider("scripted", builder="toolcell.models.scripted:build"),
}
# pydantic-ai puts what follows "gateway/" into a URL, so only these routes can be named.
PROVIDERS |= {
    f"gateway/{name}": replace(
        PROVIDERS[name],
        key_variables=("PYDANTIC_AI_GATEWAY_API_KEY",),
        url_variable="PYDANTIC_AI_GATEWAY_BASE_URL",
        needs_key=True,
    )
    for name in ("anthropic", "bedrock", "google-cloud", "groq", "openai", "openai-chat", "openai-responses")
}

# Providers that pydantic-ai has and a job may not name, each with the reason.
WITHHELD = {
    "claude-agent": "it runs a program on the orchestrator, outside any sandbox",
    "github": "GitHub has retired the service",
    "openai-chatgpt": "it would use a person's login on the orchestrator's machine",
    "openai-codex": "it would use a person's login on the orchestrator's machine",
}

SECRET_VARIABLES = {
    *(name for provider in PROVIDERS.values() for name in provider.key_variables),
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
}
