"""Makes a sandbox's clients trust the authorities that the worker sends, as well as the image's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from toolcell_proto.wire.certificates import find_certificates
from toolcell_proto.wire.layout import PACKAGES, TOOLSET

# Not in /tmp, which a session takes along to its next worker, whose gate has another authority.
_BUNDLE = Path(TOOLSET, ".toolcell-authorities.pem")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "HTTPLIB2_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


def write_bundle(authorities: str, env: Mapping[str, str]) -> None:
    """Call it as the template's user, so that no tool can change the file."""
    named = [
        Path(TOOLSET, given[name]) for given in (os.environ, env) for name in _VARIABLES if name in given
    ]
    own = [each for path in dict.fromkeys([*named, *map(Path, _SYSTEM_BUNDLES)]) for each in _read(path)]
    own = own or [each for path in Path(PACKAGES).glob("certifi/cacert.pem") for each in _read(path)]
    _BUNDLE.unlink(missing_ok=True)
    _BUNDLE.write_text("".join(dict.fromkeys([*own, *find_certificates(authorities)])))
    _BUNDLE.chmod(0o444)


def use_bundle() -> None:
    """Call it once the toolset's packages are on the path, and before any is imported."""
    if _BUNDLE.exists():
        for name in _VARIABLES:
            # A file that is named and not there yet, as one in the workspace, could not be included.
            if Path(os.environ.get(name) or _BUNDLE).exists():
                os.environ[name] = str(_BUNDLE)
        with suppress(ImportError):  # Many libraries ask certifi, which reads no variable.
            vars(__import__("certifi")).update(where=lambda: str(_BUNDLE))


def _read(path: Path) -> list[str]:
    try:
        return find_certificates(path.read_text("latin-1"))
    except OSError:
        return []
