"""One stack for these tests, with a secret, a site on loopback that it may reach, and a collector."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.otlp import otlp_receiver


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.path)))
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def collector():
    with otlp_receiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def stack(site, collector, start_lasting_stack):
    return start_lasting_stack(
        env={
            "TOOLCELL_SECRET_API_KEY": "sk-0123456789",
            "TOOLCELL_PRIVATE_HOSTS": f"{site},{site.replace('127.0.0.1', 'localhost')}",
            "UV_CONSTRAINT": str(Path(__file__).with_name("server-constraints.txt")),
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        }
    )


@pytest.fixture(scope="session")
def client(stack):
    return stack.client()


@pytest.fixture(scope="session")
def shop_path():
    return Path(__file__).with_name("shop.py")
