"""Packages' own set-up code in a real sandbox, with an index and a registry on loopback that want a login."""

import json
import secrets
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock
from zipfile import ZipFile

import pytest

from tests.support.components import missing
from tests.support.images import base_image, build_image, compiler_image, node_image
from tests.support.npm_registry import serving_registry
from tests.support.package_index import PASSWORD, TOKEN, serving_index
from tests.support.stack import eventually
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolsetSource
from toolcell_proto.wire.layout import PACKAGES, TOOL_UID
from toolcell_runtime.settings import load_settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.containers import Containers
from toolcell_workers.engine.images import Images, images
from toolcell_workers.engine.options import WORKER_LABEL
from toolcell_workers.network.indexes import find_indexes
from toolcell_workers.sandbox.builder import Builder

# Tries the ways out that a program has, and writes down what it got.
SNOOP = """
import json, os, pathlib, socket, urllib.request

def attempt(action):
    try:
        return str(action())
    except OSError:
        return "refused"

def through_proxy():
    with socket.create_connection(("127.0.0.1", 1023)) as proxy:
        proxy.sendall(b"CONNECT 127.0.0.1:PORT HTTP/1.1" + bytes([13, 10] * 2))
        if b" 200 " not in proxy.recv(100):
            raise OSError

seen = {
    "server": [attempt(lambda: socket.create_connection(("127.0.0.1", PORT))), attempt(through_proxy)],
    "files": [attempt(pathlib.Path(path).touch) for path in ("MARK", "/opt/toolcell/runner/planted.py")],
    "user": os.getuid(),
    "told": [dict(os.environ), urllib.request.urlopen("http://packages.toolcell.internal/PAGE").read().decode()],
}
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
BACKEND = """
import zipfile

def build_wheel(folder, *_, **__):
    exec(open("code.txt").read(), {})
    with zipfile.ZipFile(f"{folder}/NAME-1.0-py3-none-any.whl", "w") as wheel:
        wheel.write("seen.json")
        wheel.writestr("NAME-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: NAME\\nVersion: 1.0\\n")
        wheel.writestr("NAME-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any\\n")
    return "NAME-1.0-py3-none-any.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Worker:
    def __init__(self, engine):
        self._engine, self._id = engine, f"test-{secrets.token_hex(6)}"
        self.containers = Containers(load_settings(), self._id)

    def builder(self, **ceiling):
        settings = load_settings()
        settings = settings.model_copy(update={"ceiling": settings.ceiling.model_copy(update=ceiling)})
        return Builder(settings, Mock(), self.containers)

    def ensure(self, base=None, **fields):
        settings = load_settings().model_copy(update={"base_image": base} if base else {})
        toolset = ToolsetSource(name="t", bundle="b", **fields)
        attempt = Attempt(Mock(stopped=threading.Event()))
        return Images(self._engine, settings, self.builder().run).ensure(toolset, attempt)

    def run(self, image, script):
        command = ["sh", "-c", f"PATH={PACKAGES}/bin:$PATH; {script}"]
        options = {"user": str(TOOL_UID), "network_mode": "none", "remove": True}
        return self._engine.containers.run(image, command, **options).decode()

    def has_no_containers(self):
        return not self._engine.api.containers(all=True, filters={"label": f"{WORKER_LABEL}={self._id}"})


@pytest.fixture
def worker(engine):
    worker = Worker(engine)
    with closing(worker.containers):
        yield worker
        assert eventually(worker.has_no_containers)


@pytest.fixture
def index(tmp_path, monkeypatch):
    with serving_index(tmp_path / "index") as index:
        monkeypatch.setenv("UV_INDEX", index.url)
        find_indexes.cache_clear()
        yield index
    find_indexes.cache_clear()


@pytest.fixture
def registry(tmp_path, monkeypatch):
    with serving_registry(tmp_path) as registry:
        for variable, value in registry.env.items():
            monkeypatch.setenv(variable, value)
        yield registry


@pytest.fixture
def name():
    """Of a package that no image has yet."""
    return f"package{secrets.token_hex(6)}"


class Snoop:
    def __init__(self, server, mark):
        self._server, self._mark = server, mark

    def source(self, page):
        port = str(self._server.getsockname()[1])
        return SNOOP.replace("PORT", port).replace("MARK", str(self._mark)).replace("PAGE", page)

    def assert_it_reached_only_the_index(self, report, name):
        seen = json.loads(report)
        assert (seen["server"], seen["files"], seen["user"]) == (["refused"] * 2, ["refused"] * 2, TOOL_UID)
        assert name in seen["told"][1]
        assert not any(secret in str(seen["told"]) for secret in (PASSWORD, TOKEN, "WORKERS_OWN"))
        assert not self._mark.exists()
        with pytest.raises(BlockingIOError):
            self._server.accept()


@pytest.fixture
def snoop(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKERS_OWN", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield Snoop(server, tmp_path / "ran")


def add_source(index, name, code):
    files = {"backend.py": BACKEND.replace("NAME", name), "code.txt": code}
    index.add_source(name, PYPROJECT, "pyproject.toml", more_files=files)


def test_a_python_build_reaches_only_the_index_and_never_runs_on_the_worker(worker, index, snoop, name):
    add_source(index, name, snoop.source(f"simple/{name}/"))
    # The base's own pip serves here, which spares the quick suite an image.
    with (
        worker.builder().run(worker.ensure(), "wheel", [name], 200, None) as output,
        ZipFile(output.contents) as wheel,
    ):
        snoop.assert_it_reached_only_the_index(wheel.read("seen.json"), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "seconds", "message"),
    [
        (
            "print('x\\n' * 10**5); raise SystemExit('no ' + 'libfoo')",
            200,
            "status 1. The end of its log:(?s:.*)no libfoo",
        ),
        ("import time; time.sleep(600)", 2, "ran out of time"),
        ("held = b'x' * 2**29; import time; time.sleep(600)", 200, "more than 256 MB of memory"),
        ("open('big', 'wb').write(b'x' * 2**26)", 200, "No space left|File too large"),
        (
            "import socket; socket.getaddrinfo('elsewhere.invalid', 80)",
            200,
            "only the operator's package index",
        ),
    ],
    ids=["failure", "time", "memory", "disk", "host"],
)
def test_a_failed_build_says_why_and_nothing_of_the_index(worker, index, name, code, seconds, message):
    add_source(index, name, code)
    build = worker.builder(memory=256 * MB, disk=32 * MB).run(worker.ensure(), "wheel", [name], seconds, None)
    with pytest.raises(LoadError, match=message) as failure, build:
        pass
    text = str(failure.value)
    assert len(text) < 7000
    assert not any(secret in text for secret in (PASSWORD, TOKEN, str(index.server.server_port)))


@pytest.mark.slow
def test_an_index_that_fails_during_a_build_is_not_the_toolsets_fault(worker, index, name):
    index.overrides[f"/simple/{name}/"] = 503, {}, b""
    build = worker.builder().run(worker.ensure(), "wheel", [name], 200, None)
    with pytest.raises(UnavailableError, match="index answered 503"), build:
        pass


@pytest.mark.slow
def test_a_tool_imports_packages_that_have_no_wheel(start_stack, index, snoop, name, tmp_path):
    setup = f"""
from setuptools import setup
import shutil
shutil.copy("seen.json", "{name}.py")
setup(name="{name}", version="1.0", py_modules=["{name}"], install_requires=["doc" + "opt==0.6.2"])
"""
    index.add_source(name, snoop.source(f"simple/{name}/") + setup)
    (tools := tmp_path / "tools" / "tools.py").parent.mkdir()
    tools.write_text(f"""
# /// script
# dependencies = ["{name}"]
# ///
from toolcell import tool

@tool
def report():
    import docopt, {name}
    return [docopt.__version__, open({name}.__file__).read()]
""")
    client = start_stack(env=index.env).client()
    version, report = client.load(tools).call("report", {}).output
    assert version == "0.6.2"
    snoop.assert_it_reached_only_the_index(report, name)

    add_source(index, f"{name}broken", "raise SystemExit('no libfoo')")
    tools.write_text(tools.read_text().replace(name, f"{name}broken"))
    with pytest.raises(LoadError, match=r"(?s)broken==1\.0 failed.*no libfoo"):
        client.load(tools)


@pytest.mark.slow
def test_an_extension_is_compiled_in_the_slim_bases_twin_and_otherwise_the_remedy_is_named(
    engine, worker, index, name, monkeypatch
):
    code = f"""#include <Python.h>
    static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}", "compiled"}};
    PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModuleDef_Init(&module); }}
    """
    extension = f"Extension('{name}', ['a.c'])"
    setup = f"from setuptools import *; setup(name='{name}', version='1.0', ext_modules=[{extension}])"
    index.add_source(name, setup, more_files={"a.c": code})
    base = base_image(engine)
    monkeypatch.setattr(images, "OFFICIAL_BASE", "another")
    with pytest.raises(LoadError, match=r"has no C compiler.*--package build-essential"):
        worker.ensure(dependencies=(name,))

    monkeypatch.setattr(images, "OFFICIAL_BASE", base)
    monkeypatch.setattr(images, "OFFICIAL_CODE_BASE", compiler_image(engine))
    image = worker.ensure(dependencies=(name,))
    assert (
        worker.run(image, f"! command -v cc && python3 -c 'import {name}; print({name}.__doc__)'")
        == "compiled\n"
    )


@pytest.mark.slow
def test_an_npm_install_reaches_only_the_registry_and_never_runs_on_the_worker(
    engine, worker, registry, snoop, name
):
    mischief = "mkfifo pipe; ln -s /opt/toolcell/runner out; ln -s $PWD/seen.json own; chmod 6777 snoop.py"
    files = {"snoop.py": snoop.source(name)}
    registry.add(name, files, scripts={"postinstall": f"python3 snoop.py; {mischief}"})
    program = (
        f"#!/usr/bin/env node\nconsole.log(require('fs').readFileSync(require.resolve('{name}/own'), 'utf8'))"
    )
    registry.add(f"@acme/{name}", {"cli.js": program}, bin={"report": "cli.js"}, dependencies={name: "^1"})
    registry.add(f"@acme/{name}", version="2.0.0")

    image = worker.ensure(node_image(engine), npm_packages=(f"@acme/{name}@^1",))

    snoop.assert_it_reached_only_the_index(worker.run(image, "report"), name)
    listing = worker.run(image, f"cd /node_modules/{name} && stat -c '%n %a %u' *")
    assert listing.splitlines() == ["own 777 0", "package.json 644 0", "seen.json 644 0", "snoop.py 755 0"]


@pytest.mark.slow
def test_a_misspelt_npm_package_is_named_and_no_compiler_is_advised(engine, worker, registry, name):
    with pytest.raises(LoadError, match=rf"(?s)The build of {name} failed.*404") as failure:
        worker.ensure(node_image(engine), npm_packages=(name,))
    assert "compiler" not in str(failure.value)


@pytest.mark.slow
def test_the_base_that_is_advised_for_a_native_addon_keeps_node(engine, worker, registry, name):
    registry.add(name, scripts={"install": "cc addon.c"})
    with pytest.raises(LoadError, match="build-essential --package npm --tag toolcell-base:node"):
        worker.ensure(node_image(engine), npm_packages=(name,))


@pytest.mark.slow
def test_node_is_copied_into_a_base_that_lacks_it(engine, worker, registry, name, tmp_path, monkeypatch):
    """This machine's Node, laid out as in the official image, stands in for that."""
    node, npm = (
        Path(shutil.which(each) or missing(f"{each} is not on the path.")) for each in ("node", "npm")
    )
    folder, tag = tmp_path / "node", f"toolcell-test-base:{secrets.token_hex(6)}"
    shutil.copytree(npm.resolve().parents[1], folder / "npm")
    shutil.copy(node, folder)
    (folder / "Dockerfile").write_text(
        f"FROM {base_image(engine)}\nCOPY node /usr/local/bin/\nCOPY npm /usr/local/lib/node_modules/npm\n"
        "RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm"
    )
    monkeypatch.setattr(images, "OFFICIAL_NODE", build_image(engine, tag, folder))
    monkeypatch.setattr(images, "DEBIAN_NODE_BASE", "toolcell-test-base:absent")
    registry.add(
        name, {"cli.js": "#!/usr/bin/env node\nconsole.log(process.execPath)"}, bin={"where": "cli.js"}
    )
    try:
        image = worker.ensure(npm_packages=(name,))
    finally:
        engine.images.remove(tag)
    assert worker.run(image, "where; sh -lc where").split() == ["/opt/toolcell/node/bin/node"] * 2


def test_where_node_cannot_be_pulled_the_remedy_is_named(worker, registry, monkeypatch):
    monkeypatch.setattr(images, "OFFICIAL_NODE", f"127.0.0.1:{registry.server.server_port}/node")
    monkeypatch.setattr(images, "DEBIAN_NODE_BASE", "toolcell-test-base:absent")
    with pytest.raises((LoadError, UnavailableError), match="build-base --package npm --tag"):
        worker.ensure(npm_packages=())


@pytest.mark.slow
def test_admission_counts_what_a_build_holds(start_stack, index, name, tmp_path):
    code = f"""
import time, urllib.request
held = b"x" * 400 * 2**20
while True:
    try:
        urllib.request.urlopen("http://packages.toolcell.internal/simple/{name}end/")
        raise SystemExit("told to end")
    except OSError:
        time.sleep(0.2)
"""
    add_source(index, name, code)
    (tools := tmp_path / "tools" / "tools.py").parent.mkdir()
    tools.write_text(f'# /// script\n# dependencies = ["{name}"]\n# ///\n')
    client = start_stack(env=index.env).client()

    def is_counted():
        held = [
            (role.memory.idle_bytes, role.memory.stuck_bytes) for role in client.status().roles if role.memory
        ]
        return min(*held[0]) > 400 * MB

    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(client.load, tools)
        try:
            assert eventually(is_counted, 90)
        finally:
            add_source(index, f"{name}end", "")
        assert "told to end" in str(loading.exception())
    assert eventually(lambda: not is_counted())
