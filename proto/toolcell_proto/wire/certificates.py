"""Certificates, as they travel to a sandbox."""

import re

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def find_certificates(pem: str) -> list[str]:
    """Each with a line end, so that they can be joined."""
    return [f"{certificate}\n" for certificate in _CERTIFICATE.findall(pem)]
