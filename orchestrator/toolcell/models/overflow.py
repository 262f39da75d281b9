"""Recognises the errors by which providers say that a request is too long for the model."""

import re

from pydantic_ai import exceptions

WINDOW_FILLED = "model_context_window_exceeded"  # How a reply ends at Anthropic, Bedrock and Z.ai.

# pydantic-ai knows some of these, but only from the provider's own API, and not through a gateway.
_WORDINGS = re.compile(
    "|".join(
        [
            r"context[_ ]length[_ ]exceeded|exceeds? the context window",  # OpenAI, Azure
            r"input tokens exceed",  # OpenAI, Bedrock
            r"(prompt|input) is too long|exceed context limit",  # Anthropic, Bedrock
            r"too many total text bytes",  # Bedrock
            r"input token count.{0,40} exceeds",  # Gemini
            r"maximum (context|prompt|model) length",  # vLLM, OpenRouter, Mistral, DeepSeek, xAI
            r"exceeds the available context size|context size has been exceeded",  # llama.cpp
            r"(longer|greater) than the (model's )?context length",  # SGLang, LM Studio
            r"exceed(s|ed) (the|max) context length",  # Ollama
            r"reduce the length of the messages",  # Groq, Cerebras
            r"context window exceeds limit|exceeded model token limit",  # MiniMax, Moonshot
        ]
    ),
    re.IGNORECASE,
)


def is_overflow(error: Exception) -> bool:
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return True
    if "Request too large" in str(error):  # OpenAI and Groq: it is over a whole minute's tokens.
        return isinstance(error, exceptions.ModelAPIError)
    if isinstance(error, exceptions.ModelHTTPError) and error.status_code == 429:
        return False
    # An error may quote the model's own text, as Groq's `failed_generation` does.
    words = str(error).partition("failed_generation")[0]
    return isinstance(error, exceptions.ModelAPIError) and bool(_WORDINGS.search(words))
