"""The certificate authorities that a sandbox trusts beside those of its image."""

import logging
import os
from functools import cache
from pathlib import Path

from toolcell_proto.wire.certificates import find_certificates

logger = logging.getLogger(__name__)


def authorities_for(*, has_bound_secrets: bool) -> str:
    """As PEM: those in the worker's SSL_CERT_FILE, and the gate's own where it will be needed."""
    operators = _read_certificates(path) if (path := os.environ.get("SSL_CERT_FILE")) else ""
    if not has_bound_secrets:
        return operators
    from toolcell_workers.network import authority  # `cryptography` would slow a worker's start.

    return operators + authority.CERTIFICATE


@cache
def _read_certificates(path: str) -> str:
    """Nothing but certificates, since such a file may hold a private key too."""
    try:
        return "".join(find_certificates(Path(path).read_text("latin-1")))
    except OSError as error:
        logger.warning("SSL_CERT_FILE cannot be read (%s), so tools will not trust it.", error.strerror)
        return ""
