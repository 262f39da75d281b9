"""Says whether a failed request is worth repeating, and what to tell a person about it."""

import os
from typing import Any

from pydantic_ai import exceptions

from toolcell.models.catalog import SECRET_VARIABLES
from toolcell.models.exchange import ChatRequest, Ending, Fault, Reply
from toolcell.models.overflow import is_overflow
from toolcell_proto.errors import ToolcellError

MAX_MESSAGE_CHARS = 2000

_PERMANENT = (
    exceptions.ModelRequestRejectedError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelInvalidResponseError,
)
_TRANSIENT_STATUSES = (408, 409, 429)


def classify(error: Exception, request: ChatRequest) -> Fault | Reply:
    if isinstance(error, exceptions.ModelHTTPError) and _field(error.body, "code") == "tool_use_failed":
        # Groq checks arguments itself, and reports the model's mistake as if it were ours.
        return Reply(Ending.MALFORMED, detail=_printable(str(_field(error.body, "message"))))
    overflow = is_overflow(error) or _status(error) == 413
    return Fault(
        kind=type(error).__name__,
        message=_printable(f"{request.model.name}: {_describe(error, request)}"),
        transient=not overflow and _is_transient(error),
        overflow=overflow,
        rate_limited=isinstance(error, exceptions.ModelRateLimitError) or _status(error) == 429,
        retry_after_seconds=getattr(error, "retry_after", None),
    )


def may_be_about_images(error: exceptions.ModelHTTPError) -> bool:
    """Providers word this in many ways. llama.cpp and Ollama answer 500 if the model cannot see."""
    if error.in_stream or is_overflow(error) or _field(error.body, "code") == "tool_use_failed":
        return False
    return error.status_code in (400, 413, 415, 422) or (
        error.status_code == 500 and "image" in str(error.body).lower()
    )


def _is_transient(error: Exception) -> bool:
    if isinstance(error, _PERMANENT):
        return False
    if isinstance(error, exceptions.ModelHTTPError) and not error.in_stream:
        return error.status_code in _TRANSIENT_STATUSES or error.status_code >= 500
    return isinstance(error, exceptions.ModelAPIError)


def _describe(error: Exception, request: ChatRequest) -> str:
    match error:
        case exceptions.ModelFeatureUnsupportedError(feature="tool_choice"):
            thinking = ", or turn thinking off" if request.settings.get("thinking") else ""
            return (
                "This model cannot be forced to call a tool. "
                f'Use tool_choice="auto" and ask for the tool in the prompt{thinking}.'
            )
        case exceptions.ModelHTTPError():
            words = str(_field(error.body, "message") or error.body or "No reason was given").rstrip(".")
            message = f"{words} (HTTP {error.status_code})."
            if error.suggested_model_id:
                return f"{message} Did you mean {error.suggested_model_id!r}?"
            if isinstance(error, exceptions.ModelNotFoundError) or error.status_code == 404:
                return f"{message} Check the model's name, and the base URL if one is set."
            if isinstance(error, exceptions.ModelAuthenticationError) or error.status_code == 401:
                return f"{message} Check the orchestrator's key for this provider."
            return message
        case exceptions.UserError() if "built-in tools at the same time" in str(error):
            return (
                "This model cannot use a hosted tool beside other tools. Use a later one, such as Gemini 3."
            )
        case exceptions.ModelRequestTimeout():
            return f"The reply took over {error.timeout:g} s. Ask for less, or see the setting `timeout`."
        case exceptions.ModelConnectionError():
            return f"{str(error).rstrip('.')}. Check that the orchestrator can reach the model's server."
        case ToolcellError() | exceptions.AgentRunError() | exceptions.UserError():
            return str(error)
    return f"{type(error).__name__}: {error}"


def _status(error: Exception) -> int | None:
    return error.status_code if isinstance(error, exceptions.ModelHTTPError) else None


def _field(body: Any, name: str) -> Any:
    """A field of an error's body, which some SDKs unwrap from its `error` and others do not."""
    inner = body.get("error", body) if isinstance(body, dict) else None
    return inner.get(name) if isinstance(inner, dict) else None


def _printable(message: str) -> str:
    """One short line with no key in it: a server may quote the credentials that it refused."""
    for variable, value in os.environ.items():
        # A short value is a placeholder for a local server, such as "none", and would match ordinary words.
        is_secret = variable in SECRET_VARIABLES or variable.endswith(("_API_KEY", "_AUTH_TOKEN"))
        if is_secret and len(key := value.strip()) >= 8:
            message = message.replace(key, f"[{variable}]")
    return " ".join(message.split())[:MAX_MESSAGE_CHARS]
