"""A model with a small context window, which refuses a larger request as a real provider does."""

from tests.support.providers.protocol import Raw, Say, data, event


def _openai(message, code=None, status=400):
    return Raw({"error": {"message": message, "type": "invalid_request_error", "code": code}}, status)


def _anthropic(message, kind="invalid_request_error", status=400):
    return Raw({"type": "error", "error": {"type": kind, "message": message}}, status)


def _coded(message, status=400, **fields):
    return Raw({"error": {"code": status, "message": message, **fields}}, status)


GEMINI, OPENAI, CLAUDE = "google:gemini-3.8-flash", "openai:gpt-6.2-sol", "anthropic:claude-sonnet-4-6"
CHAT = "openai-chat:gateway"

_RESPONSES = "Your input exceeds the context window of this model. Please adjust your input and try again."
_EXCEEDED = {"code": "context_length_exceeded", "message": _RESPONSES}
_OPENED = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt", "output": []}
_CREATED = event("response.created", response=_OPENED | {"status": "in_progress"})
_MAXIMUM = "This model's maximum context length is 8192 tokens. However, "
_GEMINI = "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."
_LLAMA = {
    "code": 400,
    "message": "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
    "type": "exceed_context_size_error",
}

OVERFLOWS = {
    "openai responses": (OPENAI, _openai(_RESPONSES, "context_length_exceeded")),
    "openai responses, error event": (
        OPENAI,
        Raw(_CREATED + event("error", error=_EXCEEDED | {"type": "invalid_request_error"})),
    ),
    "openai responses, failed response": (
        OPENAI,
        Raw(_CREATED + event("response.failed", response=_OPENED | {"status": "failed", "error": _EXCEEDED})),
    ),
    "openai, a minute's tokens": (
        OPENAI,
        _openai(
            "Request too large for gpt-4o in organization org-1 on tokens per min (TPM): Limit 30000, "
            "Requested 31538. The input or output tokens must be reduced in order to run successfully.",
            "rate_limit_exceeded",
            429,
        ),
    ),
    "openai chat": (
        CHAT,
        _openai(
            "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 280000 "
            "tokens. Please reduce the length of the messages.",
            "context_length_exceeded",
        ),
    ),
    "azure": (CHAT, _openai(f"{_MAXIMUM}your messages resulted in 9000 tokens.", "context_length_exceeded")),
    "anthropic": (CLAUDE, _anthropic("prompt is too long: 208000 tokens > 200000 maximum")),
    "anthropic, with max_tokens": (
        CLAUDE,
        _anthropic("input length and `max_tokens` exceed context limit: 198000 + 4096 > 200000"),
    ),
    "anthropic, bytes": (
        CLAUDE,
        _anthropic("Request exceeds the maximum allowed number of bytes.", "request_too_large", 413),
    ),
    "anthropic, stop reason": (CLAUDE, Say("I was saying", ending="model_context_window_exceeded")),
    "gemini": (
        GEMINI,
        Raw({"error": {"code": 400, "message": _GEMINI, "status": "INVALID_ARGUMENT"}}, 400),
    ),
    "bedrock, through a gateway": (
        CHAT,
        _coded("ValidationException: Input is too long for requested model."),
    ),
    "openrouter": (
        CHAT,
        _coded(
            "This endpoint's maximum context length is 131072 tokens. However, you requested about 150000 "
            "tokens (150000 of text input)."
        ),
    ),
    "vllm": (
        "vllm:local",
        _coded(f"{_MAXIMUM}your prompt contains at least 8193 input tokens.", type="BadRequestError"),
    ),
    "llama.cpp": ("llamacpp:local", Raw({"error": _LLAMA}, 400)),
    "llama.cpp, in the stream": ("llamacpp:local", Raw(data({"error": _LLAMA}))),
    "mistral": (
        CHAT,
        Raw(
            {
                "object": "error",
                "message": "Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 "
                "maximum context length",
                "type": "invalid_request_invalid_args",
                "code": "3051",
            },
            400,
        ),
    ),
    "groq": (CHAT, _openai("Please reduce the length of the messages or completion.")),
    "xai": (
        CHAT,
        _coded("This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
    ),
    "sglang": (
        CHAT,
        _coded("The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
    ),
}
"""By whose it is: a model that speaks the protocol, and the refusal."""


class Window:
    """For `provider.expect(*window.replies)`. `answer` gives the reply to a request that fits."""

    def __init__(self, chars, refusal, answer=lambda _: Say("Noted."), notes=None):
        self.chars = chars
        self.refusals = 0
        self.summaries = []
        self.answered = []
        self.replies = [self._reply] * 5000
        self.refusal = refusal
        self._answer = answer
        self._notes = notes or (lambda _: Say(f"NOTES-{len(self.summaries)}."))

    def _reply(self, request):
        if len(request.text) > self.chars:
            self.refusals += 1
            return self.refusal
        if "You write the notes" in request.text:
            self.summaries.append(request)
            return self._notes(request)
        self.answered.append(request)
        return self._answer(request)
