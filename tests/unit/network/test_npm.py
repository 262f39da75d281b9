"""The gate as an npm registry, behind which are only this test's servers on loopback."""

import hashlib
import json
import os

import pytest

from tests.support.npm_registry import serving_registry
from tests.support.package_index import PASSWORD, TOKEN
from tests.unit.network.test_packages import Sandbox
from toolcell_proto.wire.allowlist import PACKAGE_INDEX, Flag
from toolcell_workers.network.npmrc import find_registry


@pytest.fixture(autouse=True)
def npmrc(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.lower().startswith("npm_config_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".npmrc"


@pytest.fixture
def registry(monkeypatch, tmp_path):
    with serving_registry(tmp_path) as registry:
        for name, value in registry.env.items():
            monkeypatch.setenv(name, value)
        registry.add("@acme/Demo.js", dependencies={"other": "^1"})
        yield registry


@pytest.fixture
def sandbox(registry):
    sandbox = Sandbox(npm_registry="")
    yield sandbox
    sandbox.gate.close()
    told = f"{sandbox.heard} {sandbox.gate.take_notes()} {sandbox.attempt.spans}"
    assert not any(secret in told for secret in (PASSWORD, TOKEN, "127.0.0.1"))
    assert not any(headers["Authorization"] for _, headers in registry.storage.requests)


def test_a_package_is_served_with_no_url_or_login_of_the_registrys(sandbox):
    page = json.loads(sandbox.ask("/@acme%2fDemo.js")[1])
    manifest = page["versions"][page["dist-tags"]["latest"]]
    assert manifest["dependencies"] == {"other": "^1"}
    status, tarball = sandbox.ask(manifest["dist"]["tarball"].removeprefix(f"http://{PACKAGE_INDEX.name}"))
    assert (status, hashlib.sha1(tarball).hexdigest()) == (200, manifest["dist"]["shasum"])


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("PUT", "/demo"),
        *(("GET", path) for path in ("/-/whoami", "/..", "/@a/..", "/a?write=true", "/simple/a/")),
    ],
)
def test_nothing_but_reading_a_package_reaches_the_registry(sandbox, registry, method, path):
    assert sandbox.ask(path, method)[0] in (404, 405)
    assert not registry.server.requests


def test_the_grant_for_python_packages_does_not_open_the_registry(registry):
    sandbox = Sandbox(Flag.PACKAGES)
    assert sandbox.ask("/@acme%2fDemo.js")[0] == 404
    sandbox.gate.close()
    assert not registry.server.requests


def test_a_refused_login_and_a_broken_configuration_name_npm(sandbox, monkeypatch):
    monkeypatch.delenv("npm_config_userconfig")
    assert b"answered 401. The operator can check its login in npm's" in sandbox.ask("/demo")[1]
    monkeypatch.setenv("npm_config_registry", "nowhere")
    assert b"npm's configuration on the worker is malformed" in sandbox.ask("/demo")[1]


def test_registries_and_logins_are_read_as_npm_reads_them(npmrc, monkeypatch):
    lines = [
        "\ufeffregistry = https://all.example/npm ; ours",
        "# @acme:registry=https://old.example",
        '@acme:registry="https://acme.example:8443/a/b/"',
        "//acme.example:8443/a/:_authToken=${ACME_TOKEN}",
        "//all.example/npm/:username=me",
        "//all.example/npm/:_password=cHc=",
        "//other.example/:_auth=eW91OnB3",
    ]
    npmrc.write_bytes("\r\n".join(lines).encode())
    monkeypatch.setenv("ACME_TOKEN", "t0k")

    def find(package):
        registry = find_registry(package, "https://default.example")
        return str(registry.url), registry.token or registry.login

    assert find("@acme/x") == ("https://acme.example:8443/a/b/", "t0k")
    assert find("acme") == find("@else/x") == ("https://all.example/npm/", ("me", "pw"))
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", "https://other.example")
    assert find("x") == ("https://other.example/", ("you", "pw"))
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", "https://all.example/else")
    assert find("x") == ("https://all.example/else/", None)
    monkeypatch.delenv("NPM_CONFIG_REGISTRY")
    npmrc.unlink()
    assert find("x") == ("https://default.example/", None)
