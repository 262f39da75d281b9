"""Sizes past which toolcell refuses. What an operator may change is in `settings`."""

MB = 1024 * 1024

# The code tools' default `memory` and `disk`: enough for pandas to read, clean and write a 200 MB CSV file.
CODE_TOOLS_BYTES = 2048 * MB

MAX_ARGUMENTS_BYTES = 16 * MB
MAX_RESULT_BYTES = 16 * MB
MAX_PRINT_BYTES = 64 * 1024  # For each of stdout and stderr; the rest is counted and dropped.
MAX_PROMPT_BYTES = 16 * MB
MAX_BUNDLE_BYTES = 128 * MB
MAX_JSON_DEPTH = 100
MAX_TOOLS = 1000  # In one toolset.
MAX_DEPENDENCIES = 200  # Of one toolset.
MAX_CALLS_PER_STEP = 256
MAX_KEY_LENGTH = 512  # Of an idempotency key or a group's name.
MAX_REPLY_BYTES = 32 * MB  # A model's text and calls in one step.

# `fields.py` holds every field to one of these. A field that is not named here has the limit of its type.
MAX_TEXT_BYTES = 4 * 1024
MAX_COLLECTION_BYTES = 1 * MB
MAX_FIELD_BYTES = {
    "prompt": MAX_PROMPT_BYTES,
    "instructions": MAX_PROMPT_BYTES,
    "options": 32 * MB,  # A model's, which may be a script or a chat template.
    "toolsets": 64 * MB,  # The descriptions of all of an agent's tools.
    "agents": 64 * MB,  # All that an agent's sub-agents are made of.
    "tools": 32 * MB,  # The descriptions of one toolset's tools.
    "description": 1 * MB,
    "parameters": 4 * MB,
    "returns": 4 * MB,
    "command": 1 * MB,  # An MCP server's.
    "reason": 1 * MB,  # For a denial.
}

_SCALARS = {str, int, float, bool, type(None)}


def is_too_deep(value: object) -> bool:
    """Whether JSON data is nested past the limit. It goes by levels, so no depth exhausts the stack."""
    containers = (list, tuple, dict)
    level = [value] if isinstance(value, containers) else []
    for _ in range(MAX_JSON_DEPTH):
        if not level:
            break
        level = [
            item
            for each in level
            for item in (each.values() if isinstance(each, dict) else each)
            if type(item) not in _SCALARS and isinstance(item, containers)
        ]
    return bool(level)
