"""The users, paths and limits inside a sandbox, which the worker must know too."""

TOOL_UID = 65534
"""Also its group. It is `nobody`, because some programs refuse a user that /etc/passwd lacks."""
TEMPLATE_UID = 65533

RUNNER = "/opt/toolcell/runner"
PACKAGES = "/opt/toolcell/site"
"""pydantic and the toolset's dependencies, any of which can put any file there."""
NODE = "/opt/toolcell/node"
"""Node and npm, where they were added to a base that lacks them."""
NODE_MODULES = "/opt/toolcell/npm/node_modules"
"""The toolset's npm packages."""
TOOLSET = "/toolset"
"""The unpacked bundle. It belongs to the template's user, so a tool can only read it."""
WORKSPACE = "/workspace"
SCRATCH = "/tmp"
WORKING_FOLDER = f"{SCRATCH}/toolcell-cwd"
"""Of a tool with no workspace. It is not SCRATCH, so that its files can be told from temporary ones."""
SHARED_MEMORY = "/dev/shm"
USER_BASE = f"{SCRATCH}/.local"
"""Where pip installs in a session."""

IMPORT_SECONDS = 5
"""How long executing the tool file may take before it starts to count against the call's timeout."""
SHUTDOWN_SECONDS = 5
"""How long a call waits, after the tool has returned, for its threads and exit handlers."""

INTERRUPT_SECONDS = 3
"""How long a session's call has to heed an interrupt, before its process is killed."""
CHORE_INTERRUPT_SECONDS = 30
"""The same for a save, which must not cost the variables that it is there to keep."""

MACHINE_OUT_OF_MEMORY = 75
"""The supervisor's exit code if the kernel has ended a process of a sandbox that was within its limit."""

MAX_TOOL_SPANS = 200
MAX_SPAN_ATTRIBUTES = 32
MAX_SPAN_TEXT = 1024

_MOUNTS = {"/proc", "/sys", "/dev", "/run", SCRATCH, TOOLSET, WORKSPACE}


def is_in_image(path: str) -> bool:
    """Whether a normalised path is in the image's read-only files, which hold no call's data."""
    top = path.lstrip("/").partition("/")[0]
    return path.startswith("/") and bool(top) and f"/{top}" not in _MOUNTS


def limit_span_text(text: str) -> str:
    """Long text is left out whole, since half of a secret could not be redacted."""
    return text if len(text) <= MAX_SPAN_TEXT else f"[{len(text)} characters]"
