"""A loopback stand-in for model providers. It speaks their protocols, and rejects what they reject."""

from tests.support.providers.protocol import Raw, Say, http_error
from tests.support.providers.server import KEY, ProviderServer

MODELS = [
    "google:gemini-3.8-flash",
    "openai:gpt-6.2-sol",
    "anthropic:claude-sonnet-4-6",
    "llamacpp:local",
]
"""One model for each protocol."""

__all__ = ["KEY", "MODELS", "ProviderServer", "Raw", "Say", "http_error"]
