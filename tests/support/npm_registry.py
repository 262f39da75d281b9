"""An npm registry on loopback that wants a token. Its files are on a second server, which must get none."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import unquote

from tests.support.package_index import PASSWORD, TOKEN, serving_http
from tests.support.wheels import pack


class Registry:
    def __init__(self):
        self._pages, self._tarballs = {}, {}

    def add(self, name, files=None, version="1.0.0", **manifest):
        manifest |= {"name": name, "version": version}
        tarball = pack("package", {"package.json": json.dumps(manifest), **(files or {})})
        path = f"/{hashlib.sha1(tarball).hexdigest()}"
        self._tarballs[path] = tarball
        url = f"{self.storage.url}{path}?token={TOKEN}"
        page = self._pages.setdefault(f"/npm/{name}", {"name": name, "versions": {}, "_source": url})
        page["versions"][version] = manifest | {
            "dist": {"tarball": url, "shasum": path[1:]},
            "_resolved": url,
        }
        page["dist-tags"] = {"latest": version}

    def answer_for_registry(self, path, headers):
        if headers["Authorization"] != f"Bearer {PASSWORD}":
            return 401, {}, b""
        page = self._pages.get(unquote(path))
        return (200, {}, json.dumps(page).encode()) if page else (404, {}, b"")

    def answer_for_storage(self, path, _headers):
        return 200, {}, self._tarballs[path]


@contextmanager
def serving_registry(folder):
    """Give its `env` to the workers."""
    registry = Registry()
    with (
        serving_http(registry.answer_for_registry) as registry.server,
        serving_http(registry.answer_for_storage) as registry.storage,
    ):
        url = f"{registry.server.url}/npm/"
        (folder / "npmrc").write_text(f"{url.removeprefix('http:')}:_authToken={PASSWORD}\n")
        registry.env = {"npm_config_registry": url, "npm_config_userconfig": str(folder / "npmrc")}
        yield registry
