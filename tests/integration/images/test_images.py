import io
import os
import secrets
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import docker
import pytest
from docker.errors import NotFound

from tests.support.images import base_image, build_image
from tests.support.stack import eventually
from tests.support.wheels import Index
from toolcell.cli import doctor
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.spans import SpanName
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.connection import PROGRAMS_LABEL, find_image
from toolcell_workers.engine.images import Images, layers
from toolcell_workers.engine.images.base import choose_base
from toolcell_workers.engine.images.cache import KEEP_UNUSED_SECONDS, ImageCache

KEPT_DAYS = KEEP_UNUSED_SECONDS // 86400


def new_lease():
    return Mock(stopped=threading.Event(), attempt=1)


def ensure(images, lease=None, **fields):
    return images.ensure(ToolsetSource(name="t", bundle="b", **fields), Attempt(lease or new_lease()))


def new_images(engine, **changes):
    return Images(engine, load_settings().model_copy(update=changes))


@pytest.fixture
def own(engine):
    """Takes the tags of images to remove afterwards."""
    tags = []
    yield lambda tag: tags.append(tag) or tag
    for tag in reversed(tags):
        with suppress(NotFound):
            engine.images.remove(tag)


@pytest.fixture
def builds(monkeypatch, own):
    """The tags that were built."""
    built, build = [], layers.build

    def record(docker, tag, *arguments):
        built.append(own(tag))
        build(docker, tag, *arguments)

    monkeypatch.setattr(layers, "build", record)
    return built


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package that no image has yet."""
    index, name = Index(tmp_path / "index"), f"greeting{secrets.token_hex(6)}"
    files = {
        "greeting.py": "def main(): print('hello')",
        "greeting.pth": "import os; os.getuid() or os.mkdir('/ran')",
        "python2.py": "print 'hello'",
        "INFO/entry_points.txt": "[console_scripts]\ngreet = greeting:main",
    }
    index.add_wheel(name, files)
    monkeypatch.setenv("UV_INDEX", index.env["UV_INDEX"])
    return name


def derive(engine, own, folder, lines):
    (folder / "Dockerfile").write_text(f"FROM {base_image(engine)}\n{lines}")
    return own(build_image(engine, f"toolcell-test-base:{secrets.token_hex(6)}", folder))


@pytest.mark.slow
def test_an_image_is_built_once_for_all_who_wait_and_a_new_runner_keeps_its_dependencies(
    engine, builds, package, monkeypatch
):
    workers = [new_images(engine), new_images(engine)]
    leases = [new_lease() for _ in range(6)]
    attempts = [Attempt(lease) for lease in leases]
    toolset = ToolsetSource(name="t", bundle="b", dependencies=(package,))
    umask = os.umask(0o077)
    try:
        with ThreadPoolExecutor(6) as pool:
            (tag,) = set(pool.map(lambda n: workers[n % 2].ensure(toolset, attempts[n]), range(6)))
    finally:
        os.umask(umask)
    assert [name.partition(":")[0] for name in builds] == ["toolcell-packages", "toolcell-sandbox"]
    leases[0].report_waiting.assert_any_call(f"an image with {package} to be built")
    assert {span.name for span in attempts[0].spans} == {SpanName.IMAGE_BUILD}

    script = """
        /opt/toolcell/site/bin/greet && test ! -e /ran && ls /opt/toolcell/site/__pycache__/greeting.*.pyc
        python3 -v -c 'import toolcell_runner, toolcell_proto.calls' 2>&1 | grep -c 'code object from .*py$'
        true
    """
    output = engine.containers.run(
        tag,
        ["sh", "-c", script],
        user="1234",
        network_mode="none",
        remove=True,
    )
    greeting, bytecode, compiled_on_import = output.decode().split()
    assert (greeting, bytecode.endswith(".pyc"), compiled_on_import) == ("hello", True, "0")

    assert ensure(workers[0], dependencies=(package.upper(),), requires_python=">=3.11") == tag
    with pytest.raises(LoadError, match="requires Python <3"):
        ensure(workers[0], dependencies=(package,), requires_python="<3")
    assert len(builds) == 2

    upgraded = {**layers.read_runner(), "runner/new.py": b""}
    monkeypatch.setattr(layers, "read_runner", lambda: upgraded)
    assert ensure(new_images(engine), dependencies=(package,)) != tag
    assert [name.partition(":")[0] for name in builds[2:]] == ["toolcell-sandbox"]


def test_a_build_needs_none_of_the_users_logins(engine, own, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"credsStore": "not-installed"}')
    context, tag = io.BytesIO(), own(f"toolcell-test-base:{secrets.token_hex(6)}")
    (tmp_path / "Dockerfile").write_text('ARG BASE\nFROM ${BASE}\nRUN ["false"]')
    with tarfile.open(fileobj=context, mode="w") as archive:
        archive.add(tmp_path / "Dockerfile", "Dockerfile")
    context.seek(0)
    client = docker.from_env()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    client.api.reload_config()

    with closing(client), pytest.raises(UnavailableError, match=r"could not build .* non-zero code: 1"):
        layers.build(client, tag, base_image(engine), context)


def test_a_stopped_call_leaves_a_build_that_others_still_wait_for(engine, package, monkeypatch):
    started, finish = threading.Event(), threading.Event()

    def build_slowly(*_):
        started.set()
        finish.wait()
        raise LoadError("the build's own end")

    monkeypatch.setattr(layers, "build_packages", build_slowly)
    images, lease = new_images(engine), new_lease()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(ensure, images, lease, dependencies=(package,))
            assert started.wait(60)
            second = pool.submit(ensure, images, dependencies=(package,))
            lease.stopped.set()
            assert "was stopped" in str(first.exception(60))
        finally:
            finish.set()
        assert str(second.exception(60)) == "the build's own end"


def test_a_toolset_may_name_only_the_operators_images(engine, own):
    name = own(f"toolcell-test-base:{secrets.token_hex(6)}")
    engine.api.tag(base_image(engine), name)
    with pytest.raises(LoadError, match=r"operator allows \(node:\*\). Add it to TOOLCELL_IMAGES"):
        ensure(new_images(engine, images=("node:*",)), image=name)
    assert find_image(engine, ensure(new_images(engine, images=("toolcell-test-*",)), image=name))


@pytest.mark.parametrize(
    ("lines", "message"), [("ENV PATH=/nowhere", "needs `python3`"), ("VOLUME /kept", "volume at /kept")]
)
def test_an_unfit_base_is_refused(engine, own, tmp_path, lines, message):
    name = derive(engine, own, tmp_path, lines)
    with pytest.raises(LoadError, match=message):
        ensure(new_images(engine, base_image=name))
    assert not engine.api.containers(all=True, filters={"ancestor": name})


def test_a_failed_pull_names_build_base_and_after_that_no_registry_is_asked(engine, own, monkeypatch):
    requests = []

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(403)

        do_HEAD = do_GET

    base, built = base_image(engine), own(f"toolcell-test-base:{secrets.token_hex(6)}")
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry:
        threading.Thread(target=registry.serve_forever, args=[0.02], daemon=True).start()
        for module in ("toolcell_workers.engine.connection", "toolcell_workers.engine.images.base"):
            monkeypatch.setattr(f"{module}.OFFICIAL_BASE", f"127.0.0.1:{registry.server_port}/python:slim")
        monkeypatch.setattr("toolcell_workers.engine.connection.DEBIAN_BASE", built)
        images = new_images(engine, base_image=None)
        try:
            with pytest.raises(UnavailableError, match=r"could not be pulled .*`toolcell build-base`"):
                ensure(images)
            assert requests
            requests.clear()
            engine.api.tag(base, built)
            assert find_image(engine, ensure(images))
            assert not requests
        finally:
            registry.shutdown()


def test_only_the_code_tools_get_the_fuller_official_image(engine, monkeypatch):
    monkeypatch.setattr("toolcell_workers.engine.connection.DEBIAN_BASE", "toolcell-test-base:absent")
    chosen = [
        choose_base(engine, Settings(), ToolsetSource(name="t", bundle="b", **fields))
        for fields in ({}, {"has_kernel": True}, {"has_kernel": True, "image": "python:3.13-slim"})
    ]
    assert chosen == ["python:3.13-slim", "python:3.13", "python:3.13-slim"]


@pytest.mark.parametrize(("labels", "verdict"), [([], "warning"), ([f"LABEL {PROGRAMS_LABEL}=1"], "ok")])
def test_doctor_notices_a_base_from_an_earlier_release(engine, own, monkeypatch, labels, verdict):
    tag = own(f"toolcell-test-base:{secrets.token_hex(6)}")
    engine.api.import_image_from_data(bytes(tarfile.RECORDSIZE), repository=tag, changes=labels)
    monkeypatch.setattr("toolcell_workers.engine.connection.DEBIAN_BASE", tag)
    monkeypatch.setattr(doctor, "load_settings", Settings)
    monkeypatch.setattr(doctor, "_call_a_tool", lambda *_: "This image is empty, so no call is made.")
    finding = next(each for each in doctor.examine(print) if each.subject == "docker")
    assert (finding.verdict, "toolcell build-base" in finding.detail) == (verdict, verdict == "warning")


@pytest.fixture
def shelve(engine, own, tmp_path):
    """Makes an image that was last used some days ago, and gives its name and id."""

    def shelve(days_ago, prepare=lambda image: None):
        name = f"toolcell-sandbox:{secrets.token_hex(12)}"
        draft = derive(engine, own, tmp_path, f"LABEL {layers.PYTHON_LABEL}={secrets.token_hex(6)}")
        image = engine.images.get(draft)
        prepare(image)  # Other tests' workers reclaim too, as soon as it has an old tag.
        image.tag(own(f"{name}-{time.strftime('%Y%m%d', time.gmtime(time.time() - days_ago * 86400))}"))
        engine.images.remove(draft)
        return name, image.id

    return shelve


def test_reclaiming_takes_old_images_that_no_container_has(engine, shelve):
    containers = []
    try:
        _, unused = shelve(KEPT_DAYS + 1)
        _, recent = shelve(KEPT_DAYS - 1)
        _, held = shelve(
            KEPT_DAYS + 1, lambda image: containers.append(engine.containers.create(image, "true"))
        )
        ImageCache(engine).reclaim()
        assert eventually(lambda: find_image(engine, unused) is None)
        assert find_image(engine, recent)
        assert find_image(engine, held)
    finally:
        for container in containers:
            container.remove()


def test_using_an_image_keeps_it_for_another_week(engine, shelve, own):
    cache = ImageCache(engine)
    name, id = shelve(KEPT_DAYS - 1)
    today = own(cache.todays_tag(name))
    assert cache.take(today).id == id
    assert today in engine.images.get(id).tags


def test_reclaiming_clears_what_a_killed_build_left_long_ago(engine, tmp_path):
    builds = Settings(home=tmp_path).folder("builds")
    for name in ("abandoned", "underway"):
        (builds / name / "numpy").mkdir(parents=True)
    os.utime(builds / "abandoned", (0, 0))
    new_images(engine, home=tmp_path).reclaim()
    assert [path.name for path in builds.iterdir()] == ["underway"]
