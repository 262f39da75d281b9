"""Who and what is where inside a sandbox."""

TOOL_UID = 65534
"""Also its group. It is `nobody`, because some programs refuse a user that /etc/passwd lacks."""
TEMPLATE_UID = 65533

TOOLSET = "/toolset"
"""The unpacked bundle. It belongs to the template's user, so a tool can only read it."""
WORKSPACE = "/workspace"
SCRATCH = "/tmp"
SHARED_MEMORY = "/dev/shm"
