"""A web service on loopback, with a certificate from a private authority."""

import gzip
import hashlib
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler
from urllib.parse import unquote

from tests.support.gate import serving

NAMES = "DNS:api.test,DNS:other.test,DNS:localhost,IP:127.0.0.1"


def make_authority(folder):
    """The file of its certificate, and a server's context for NAMES."""

    def certify(name, *options):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command.split(), *files, *options], cwd=folder, check=True, capture_output=True)

    certify("authority", "-addext", "keyUsage=critical,keyCertSign")
    signed = ["-CA", "authority.pem", "-CAkey", "authority.key", "-addext", "basicConstraints=CA:FALSE"]
    certify("server", *signed, "-addext", f"subjectAltName={NAMES}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return folder / "authority.pem", context


class Service(SimpleHTTPRequestHandler):
    """Echoes each request as JSON. `server.requests` has them all, as they arrived."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = {"target": self.path, "body": hashlib.sha256(body).hexdigest()}
        seen |= {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(seen)
        path, _, query = self.path.partition("?")
        if path == "/events":
            self.send_events()
        elif path == "/redirect":
            self.answer(b"", 302, Location=unquote(query))
        elif path == "/gzip":
            self.answer(gzip.compress(json.dumps(seen).encode()), **{"Content-Encoding": "gzip"})
        elif path == "/mirror":
            self.answer(body)
        elif path.startswith("/git") and "authorization" not in seen:
            self.answer(b"", 401, **{"WWW-Authenticate": 'Basic realm="git"'})
        elif path.startswith("/git"):
            self.answer(b"%s\trefs/heads/main\n" % (b"1" * 40) if path.endswith("refs") else b"", 200)
        else:
            self.answer(json.dumps(seen).encode())

    do_POST = do_GET

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def send_events(self):
        """The second comes only when the test allows it."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: %s\n\n" % self.headers["X-Key"].encode())
        self.server.may_go_on.wait(60)
        self.wfile.write(b"data: last\n\n")

    def log_message(self, *_):
        pass


@contextmanager
def web_service(tls=None):
    def handle(connection):
        with (
            suppress(OSError),
            tls.wrap_socket(connection, server_side=True) if tls else connection as client,
        ):
            Service(client, ("", 0), server)

    with serving(handle) as server:
        server.requests, server.may_go_on = [], threading.Event()
        yield server
