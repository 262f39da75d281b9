"""Which releases are built, with the real uv. A stand-in makes the wheels that a sandbox would."""

import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from tests.support.wheels import Index
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_workers.engine.images.interpreter import Interpreter
from toolcell_workers.engine.images.output import BuildError, Entry, Output
from toolcell_workers.engine.images.sources import install_packages
from toolcell_workers.network.indexes import find_indexes
from toolcell_workers.network.packages import Failure, PackageProxy

PYTHON = Interpreter("3.13.1", "x86_64-manylinux_2_36")


class Project(Index):
    def __init__(self, folder):
        super().__init__(folder / "index")
        self.built, self._wheels, self._scratch = [], {}, folder

    def release(self, name, version="1.0", attributes="", **wheel):
        """`wheel` is what its build makes. If it ran on the worker, it would leave a file."""
        self.add_source(
            name, f"open({str(self._scratch / 'ran')!r}, 'w')", version=version, attributes=attributes
        )
        self._wheels[f"{name.replace('_', '-')}=={version}"] = {"version": version, **wheel}

    def install(self, *dependencies):
        site = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            install_packages(dependencies, PYTHON, site, (), self._build)
        finally:
            assert not (self._scratch / "ran").exists()
        return {path.stem for path in site.glob("*.dist-info")} - {"runnerlibrary-1.0"}

    @contextmanager
    def _build(self, _recipe, packages, seconds):
        self.built += packages
        self.seconds = seconds
        options = dict(self._wheels[packages[0]])
        if options.pop("fails", False):
            raise BuildError(f"The build of {packages[0]} failed.")
        made = Index(Path(tempfile.mkdtemp(dir=self._scratch)))
        made.add_wheel(options.pop("called", packages[0].partition("=")[0].replace("-", "_")), {}, **options)
        (wheel,) = made.folder.glob("*/*.whl")
        with wheel.open("rb") as contents:
            yield Output([Entry(path=wheel.name, kind="file")], contents)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    project.add_wheel("runnerlibrary", {})
    monkeypatch.setattr("toolcell_workers.engine.images.wheels.RUNNER_DEPENDENCY", "runnerlibrary")
    monkeypatch.setenv("UV_DEFAULT_INDEX", project.folder.as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    find_indexes.cache_clear()
    yield project
    find_indexes.cache_clear()


def test_sources_are_built_at_any_depth_and_their_own_dependencies_are_found(project):
    project.add_wheel("outer", {}, requires=["middle[fast]; os_name == 'posix'"])
    project.release("middle", requires=["inner"], tag="cp313-cp313-linux_x86_64")
    project.release("inner", "1!2.0.post1")
    assert project.install("outer") == {"outer-1.0", "middle-1.0", "inner-1!2.0.post1"}


def test_the_newest_release_is_built_though_an_older_one_has_a_wheel(project):
    project.add_wheel("demo", {})
    project.release("demo", "2.0")
    project.release("demo", "3.0")
    project.add_wheel("demo", {}, tag="cp39-cp39-win32", version="3.0")
    assert (project.install("demo"), project.built) == ({"demo-3.0"}, ["demo==3.0"])


def test_nothing_is_built_that_pip_would_not_install(project):
    project.add_wheel("demo", {})
    project.release("demo", "2.0", "data-yanked")
    project.release("demo", "3.0", 'data-requires-python="&gt;=3.14"')
    project.release("demo", "4.0rc1")
    project.add_wheel("capped", {})
    project.release("capped", "2.0")
    project.add_wheel("strict", {}, requires=["capped<2"])
    assert project.install("capped", "demo", "strict") == {"capped-1.0", "demo-1.0", "strict-1.0"}
    assert not project.built
    assert project.install("demo==2.0") == {"demo-2.0"}


def test_after_a_failed_build_an_older_wheel_is_taken_and_no_older_source_is_tried(project, caplog):
    project.add_wheel("demo", {})
    project.release("demo", "2.0", fails=True)
    project.release("demo", "3.0", fails=True)
    project.release("needed")
    assert project.install("demo", "needed") == {"demo-1.0", "needed-1.0"}
    assert project.built == ["demo==3.0", "needed==1.0"]
    assert "demo==3.0 failed" in caplog.text


def test_after_a_failed_build_an_older_release_that_does_not_need_it_is_taken(project):
    project.add_wheel("outer", {})
    project.add_wheel("outer", {}, requires=["inner"], version="2.0")
    project.release("inner", fails=True)
    assert project.install("outer") == {"outer-1.0"}
    with pytest.raises(LoadError, match=r"inner==1\.0 failed"):
        project.install("outer>=2")


def test_where_wheels_would_do_a_build_has_little_time_and_need_not_reach_the_index(project, monkeypatch):
    project.add_wheel("demo", {})
    project.release("demo", "2.0")
    project.install("demo")
    assert project.seconds <= 120
    project.install("demo>=2")
    assert project.seconds > 120
    monkeypatch.setattr(PackageProxy, "list_files", AsyncMock(side_effect=Failure(502, "Cannot reach it")))
    assert project.install("demo") == {"demo-1.0"}
    with pytest.raises(UnavailableError, match="Cannot reach it"):
        project.install("demo>=2")


@pytest.mark.parametrize(
    ("wheel", "message"),
    [({"called": "runnerlibrary"}, "other than its one wheel"), ({"tag": "cp39-cp39-win32"}, "does not fit")],
)
def test_a_build_can_add_only_a_fitting_wheel_of_its_own_release(project, wheel, message):
    project.release("demo", "2.0", **wheel)
    with pytest.raises(LoadError, match=message):
        project.install("demo")


def test_what_was_built_for_one_list_is_never_given_to_another(project):
    project.add_wheel("extra", {})
    project.release("demo", requires=["extra"])
    assert project.install("demo") == {"demo-1.0", "extra-1.0"}
    project.release("demo")
    assert (project.install("demo>=1"), len(project.built)) == ({"demo-1.0"}, 2)


def test_a_built_wheel_cannot_send_the_worker_to_a_url(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/inner-1.0-py3-none-any.whl"
        project.release("demo", requires=[f"inner @ {url}"])
        with pytest.raises(LoadError, match="URL dependenc"):
            project.install("demo")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_worker_that_is_offline_takes_only_wheels(project, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    project.add_wheel("demo", {})
    project.release("demo", "2.0")
    assert project.install("demo") == {"demo-1.0"}


def test_the_operators_cut_off_date_holds_for_sources(project, monkeypatch):
    monkeypatch.setattr("toolcell_workers.engine.images.wheels.RUNNER_DEPENDENCY", "")
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2020-01-01")
    project.release("demo", "1.0", 'data-upload-time="2019-01-01T00:00:00Z"')
    project.release("demo", "2.0", 'data-upload-time="2021-01-01T00:00:00Z"')
    assert project.install("demo") == {"demo-1.0"}
