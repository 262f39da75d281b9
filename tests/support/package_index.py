"""A package index on loopback that wants a login. Its files are on a second server, which must get none."""

import base64
import hashlib
import json
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.wheels import Index

USER, PASSWORD = "operator", "s3cr3t-0f-the-index"
TOKEN = "t0k3n-1n-every-link"
JSON = "application/vnd.pypi.simple.v1+json"
_LOGIN = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        status, headers, body = self.server.answer(self.path.partition("?")[0], self.headers)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_http(answer):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class ServedIndex(Index):
    """Give `env` to the workers. Projects that are not here come from the machine's usual index."""

    def __init__(self, folder):
        super().__init__(folder)
        self.speaks_json = True
        self.overrides = {}
        """By path, a status, headers and a body for the index to answer with."""

    def answer_for_index(self, path, headers):
        if headers["Authorization"] != _LOGIN:
            return 401, {"WWW-Authenticate": "Basic"}, b""
        if path in self.overrides:
            return self.overrides[path]
        _, kind, rest = path.split("/", 2)
        if kind == "download":
            return 302, {"Location": f"{self.storage.url}/{rest}?token={TOKEN}"}, b""
        project = rest.strip("/")
        files = [self._describe(file) for file in (self.folder / project).glob("*-*")]
        if not files:
            return 404, {}, b""
        if self.speaks_json and JSON in headers["Accept"]:
            page = {"meta": {"api-version": "1.0"}, "name": project, "files": files}
            return 200, {"Content-Type": JSON}, json.dumps(page).encode()
        links = "".join(
            f'<a href="{file["url"]}#sha256={file["hashes"]["sha256"]}" '
            f'data-core-metadata="{str(file["core-metadata"]).lower()}">{file["filename"]}</a>'
            for file in files
        )
        return 200, {"Content-Type": "text/html"}, links.encode()

    def answer_for_storage(self, path, _headers):
        file = self.folder / path.removeprefix("/").removesuffix(".metadata")
        if not path.endswith(".metadata"):
            return 200, {}, file.read_bytes()
        with zipfile.ZipFile(file) as wheel:
            return 200, {}, wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA")))

    def _describe(self, file):
        return {
            "filename": file.name,
            "url": f"../../download/{file.parent.name}/{file.name}?token={TOKEN}",
            "hashes": {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()},
            "core-metadata": file.suffix == ".whl",
        }


@contextmanager
def serving_index(folder):
    index = ServedIndex(folder)
    with (
        serving_http(index.answer_for_index) as index.server,
        serving_http(index.answer_for_storage) as index.storage,
    ):
        index.url = f"http://{USER}:{PASSWORD}@127.0.0.1:{index.server.server_port}/simple"
        index.env = {"UV_INDEX": index.url}
        yield index
