"""The certificate authority with which the gate answers for the hosts that secrets are bound to.

Each worker process makes its own, and only its sandboxes trust it. Its key is never serialised.
"""

import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from toolcell_proto.hosts import Host

_PEM = serialization.Encoding.PEM
_LIFE = timedelta(days=3650)  # Longer than any worker runs.
_CLOCK_SKEW = timedelta(days=30)  # The clock of an engine in a virtual machine can lag far behind.


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _certify(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: tuple[x509.ExtensionType, bool]
) -> bytes:
    """Each extension comes with whether it is critical. Python 3.13 insists on the key identifiers."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        _ISSUER, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFE
    )
    for extension, is_critical in (
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(_KEY.public_key()), False),
        *extensions,
    ):
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(_KEY, hashes.SHA256()).public_bytes(_PEM)


# Made on import, which Python does once however many threads ask.
_KEY = ec.generate_private_key(ec.SECP256R1())
_ISSUER = _name("toolcell gate authority")
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)
CERTIFICATE = _certify(
    _ISSUER, _KEY, (x509.BasicConstraints(ca=True, path_length=0), True), (_SIGNS_CERTIFICATES, True)
).decode()


@lru_cache(maxsize=256)
def context_for(name: str) -> ssl.SSLContext:
    """For the gate's end of a tool's TLS connection to that name or address."""
    key, address = ec.generate_private_key(ec.SECP256R1()), Host(name).address
    certificate = _certify(
        _name("toolcell gate"),
        key,
        (x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(name)]), False),
        (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 0
    context.sni_callback = lambda connection, asked, _: vars(connection).update(asked_name=asked)
    # `ssl` loads a key only from a file, so this host's key passes through one, encrypted.
    password = os.urandom(32).hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(certificate + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
        context.load_cert_chain(file.name, password=password)
    return context
