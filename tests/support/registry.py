"""An image registry on loopback, which gives anyone one image under every name."""

import gzip
import hashlib
import json
import secrets
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_JSON = "application/vnd.oci.image.{}.v1+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry(ThreadingHTTPServer):
    """Its image is empty, and unlike any other."""

    def __init__(self, *architectures):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = f"127.0.0.1:{self.server_port}/base:{secrets.token_hex(6)}"
        self.requests, self.contents = [], {}
        index = self._add_document("index", manifests=[self._add_image(each) for each in architectures])
        self.contents[self.name.rpartition(":")[2]] = self.contents[index["digest"]]
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def _add_image(self, architecture):
        layer, platform = bytes(tarfile.RECORDSIZE), {"architecture": architecture, "os": "linux"}
        files = {"type": "layers", "diff_ids": [_digest(layer)]}
        config = platform | {"config": {"Labels": {"name": self.name}}, "rootfs": files}
        return {"platform": platform} | self._add_document(
            "manifest",
            config=self._add(_JSON.format("config"), json.dumps(config).encode()),
            layers=[self._add("application/vnd.oci.image.layer.v1.tar+gzip", gzip.compress(layer))],
        )

    def _add_document(self, kind, **fields):
        document = {"schemaVersion": 2, "mediaType": _JSON.format(kind), **fields}
        return self._add(document["mediaType"], json.dumps(document).encode())

    def _add(self, media_type, data):
        self.contents[_digest(data)] = media_type, data
        return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}


class _Handler(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # containerd tries TLS first, and needs a status line in answer.

    def do_GET(self):
        self.server.requests.append(self.path)
        found = self.server.contents.get(self.path.rpartition("/")[2])
        media_type, body = found or ("application/json", b"{}")
        self.send_response(200 if found or self.path == "/v2/" else 404)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
