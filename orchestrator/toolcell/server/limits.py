"""Sizes and counts past which the server refuses. An archive's own limits are those of a bundle."""

from toolcell_proto.limits import MAX_ARGUMENTS_BYTES, MAX_BUNDLE_BYTES, MB

MAX_JSON_BYTES = MAX_ARGUMENTS_BYTES
MAX_TOOLSET_UPLOAD_BYTES = MAX_BUNDLE_BYTES
MAX_FILES_UPLOAD_BYTES = 512 * MB
MAX_WRITE_IN_MEMORY_BYTES = MAX_JSON_BYTES
MAX_FILES_PER_UPLOAD = 1000
MAX_JOBS_PER_PAGE = 200
MAX_SCRIPT_STEPS = 100
MAX_OPEN_REQUESTS = 1000  # For each tenant. Each holds a socket, and its body.
