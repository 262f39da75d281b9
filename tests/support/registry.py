"""An image registry on loopback, which gives anyone one image under every name."""

import gzip
import hashlib
import json
import secrets
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry(ThreadingHTTPServer):
    """Its image is empty, and unlike any other."""

    def __init__(self, architecture):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = f"127.0.0.1:{self.server_port}/base:{secrets.token_hex(6)}"
        self.requests, self.blobs = [], {}
        layer = bytes(tarfile.RECORDSIZE)
        config = {
            "architecture": architecture,
            "os": "linux",
            "config": {"Labels": {"name": self.name}},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._add("config.v1+json", json.dumps(config).encode()),
            "layers": [self._add("layer.v1.tar+gzip", gzip.compress(layer))],
        }
        self.manifest = json.dumps(manifest).encode()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def _add(self, kind, data):
        self.blobs[_digest(data)] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": _digest(data), "size": len(data)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.blobs.get(self.path.rpartition("/")[2], self.server.manifest)
        self.send_response(200)
        self.send_header("Content-Type", _MANIFEST)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
