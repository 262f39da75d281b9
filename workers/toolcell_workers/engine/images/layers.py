"""Docker's builds: dependencies on a base image, Node and npm packages if wanted, and the runner on top."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from docker import DockerClient

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.limits import MB
from toolcell_workers.engine.connection import post
from toolcell_workers.engine.images.interpreter import Interpreter
from toolcell_workers.engine.images.output import MAX_BUILD_SECONDS, Build, add_output
from toolcell_workers.engine.images.restrictions import Restrictions

PYTHON_LABEL = "toolcell.python"
MAX_DEPENDENCIES_BYTES = 16 * 1024 * MB
_BUILD_MEMORY_BYTES = 4096 * MB  # Compiling a hostile source file can take any amount.
_BUILD_SILENCE_SECONDS = 900
# The modules of toolcell_proto that the runner imports.
_PROTO_MODULES = (
    "__init__",
    "calls",
    "errors",
    "hosts",
    "json_schema",
    "limits",
    "message",
    "permissions",
    "sessions",
    "sizes",
    "spans",
    "tools",
    "wire/*",
)


def read_dockerfile(name: str) -> bytes:
    return (_locate("toolcell_runner") / "dockerfiles" / f"{name}.Dockerfile").read_bytes()


@cache
def read_runner() -> Mapping[str, bytes]:
    """The files of the runner's build context, by path.

    They are read once, so that sandboxes speak this worker's protocol even after an upgrade on disk.
    """
    files = {"Dockerfile": read_dockerfile("sandbox")}
    for package, modules in (("toolcell_proto", _PROTO_MODULES), ("toolcell_runner", ["**/*"])):
        root = _locate(package)
        for path in sorted(path for module in modules for path in root.glob(f"{module}.py")):
            files[f"runner/{path.relative_to(root.parent)}"] = path.read_bytes()
    return files


def build_packages(
    docker: DockerClient,
    tag: str,
    base_id: str,
    dependencies: Sequence[str],
    interpreter: Interpreter,
    scratch: Path,
    restrictions: Restrictions,
    run: Build | None,
) -> None:
    from toolcell_workers.engine.images.sources import install_packages  # Most workers build nothing.

    with tempfile.TemporaryDirectory(dir=scratch) as site, tempfile.TemporaryFile(dir=scratch) as context:
        with tempfile.TemporaryDirectory(dir=scratch) as lists:
            install_packages(dependencies, interpreter, Path(site), restrictions.uv_options(Path(lists)), run)
        if sum(path.lstat().st_size for path in Path(site).rglob("*")) > MAX_DEPENDENCIES_BYTES:
            raise LoadError(f"The dependencies unpack to over {MAX_DEPENDENCIES_BYTES // MB} MB, the limit.")
        with tarfile.open(fileobj=context, mode="w") as archive:
            _add_file(archive, "Dockerfile", read_dockerfile("packages"))
            archive.add(site, "site", filter=_readable_by_all)
        context.seek(0)
        build(docker, tag, base_id, context, {PYTHON_LABEL: interpreter.version})


def build_node(docker: DockerClient, tag: str, base_id: str, node_id: str) -> None:
    build(docker, tag, base_id, _context_of({"Dockerfile": read_dockerfile("node")}), NODE=node_id)


def build_runner(docker: DockerClient, tag: str, base_id: str, files: Mapping[str, bytes]) -> None:
    build(docker, tag, base_id, _context_of(files))


def build_npm(
    docker: DockerClient, tag: str, base_id: str, packages: Sequence[str], run: Build, scratch: Path
) -> None:
    with run("npm", packages, MAX_BUILD_SECONDS) as output, tempfile.TemporaryFile(dir=scratch) as context:
        with tarfile.open(fileobj=context, mode="w") as archive:
            _add_file(archive, "Dockerfile", read_dockerfile("npm"))
            add_output(archive, output, "npm")
        context.seek(0)
        build(docker, tag, base_id, context)


def build(
    docker: DockerClient,
    tag: str,
    base_id: str,
    context: IO[bytes],
    labels: Mapping[str, str] | None = None,
    **arguments: str,
) -> None:
    # The client's `build` would unlock and send all of the user's registry logins, though nothing is pulled,
    # and would leave a proxy's password in the image's history.
    options = {
        "t": tag,
        "buildargs": json.dumps({"BASE": base_id, **arguments}),
        "labels": json.dumps(labels or {}),
        "networkmode": "none",
        "memory": _BUILD_MEMORY_BYTES,
        "forcerm": 1,
    }
    headers = {"Content-Type": "application/x-tar"}
    with post(
        docker.api, "/build", params=options, data=context, headers=headers, timeout=_BUILD_SILENCE_SECONDS
    ) as response:
        if failure := find_failure(json.loads(line) for line in response.iter_lines() if line):
            raise UnavailableError(f"Docker could not build the sandbox's image: {failure}")


def find_failure(reports: Iterable[Mapping[str, Any]]) -> str | None:
    """Follow a build or a pull to its end. A late failure is reported here, under status 200."""
    return next((report["errorDetail"]["message"] for report in reports if "errorDetail" in report), None)


def _locate(package: str) -> Path:
    """A package's folder, found without importing it."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


def _context_of(files: Mapping[str, bytes]) -> IO[bytes]:
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for path, content in files.items():
            _add_file(archive, path, content)
    context.seek(0)
    return context


def _add_file(archive: tarfile.TarFile, path: str, content: bytes) -> None:
    """Root owns it, and all can read it."""
    member = tarfile.TarInfo(path)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whatever the worker's user and umask, the sandbox's users can read the file and not change it."""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member
