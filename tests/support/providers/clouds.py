"""The loopback server, as every provider of the catalog. Each has a key of its own."""

import json
import time
from itertools import takewhile

from tests.support.https import make_authority
from tests.support.providers import bedrock
from tests.support.providers.protocol import Say
from tests.support.providers.server import ProviderServer, Received, _Handler
from toolcell.models.catalog import PROVIDERS


def key_in(variable):
    return f"key-in-{variable}-end"


class CloudServer(ProviderServer):
    def __init__(self, folder):
        """It speaks TLS, since boto3 sends a bearer token over nothing else."""
        super().__init__()
        self._authority, tls = make_authority(folder)
        self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self._http.socket.listen(128)
        self._http.RequestHandlerClass = _CloudHandler
        self.url = self.url.replace("http:", "https:")

    @property
    def env(self):
        providers = [provider for provider in PROVIDERS.values() if provider.url_variable]
        keys = [name for provider in providers for name in provider.key_variables]
        return {
            **{provider.url_variable: self.url for provider in providers},
            **{name: key_in(name) for name in keys},
            **dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE"), str(self._authority)),
            "OPENAI_API_VERSION": "2025-04-01-preview",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "CLOUDFLARE_ACCOUNT_ID": "account",
            "SNOWFLAKE_ACCOUNT": "account",
        }

    def expect(self, *replies):
        super().expect(*replies)
        self.client_ports = set()


class _CloudHandler(_Handler):
    def do_POST(self):
        server = self.server.provider
        server.client_ports.add(self.client_address[1])
        if not self.path.endswith("/converse-stream"):
            return super().do_POST()
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        server.requests.append(Received(self.path, headers, body, time.monotonic()))
        bedrock.check(body)
        reply = server.replies.popleft()
        reply = reply(server.requests[-1]) if callable(reply) else reply
        if isinstance(reply, Say):
            cut = (reply.cut_before or "never sent").encode()
            content = b"".join(takewhile(lambda frame: cut not in frame, bedrock.stream(reply)))
            status, headers = 200, {"content-type": "application/vnd.amazon.eventstream"}
        else:
            status, headers, content = reply.status, reply.headers, json.dumps(reply.body["error"]).encode()
        self._begin(status, {"content-length": len(content), **headers})
        self.wfile.write(content)
        return None
