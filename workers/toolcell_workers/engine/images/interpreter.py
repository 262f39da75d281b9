"""The Python inside a base image, which decides the wheels that fit it, and the programs beside it."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

from docker import DockerClient
from docker.errors import APIError
from packaging.version import Version

from toolcell_proto.errors import LoadError

PROBE_LABEL = "toolcell.probe"

_OLDEST_PYTHON = Version("3.11")
_GLIBC_TARGETS = (17, 28, *range(31, 41))  # The versions 2.N for which uv can choose wheels.
_PROBE = (
    "import platform, shutil, sys;"
    "print('%d.%d.%d' % sys.version_info[:3], platform.machine(), *platform.libc_ver(), sep=',');"
    "print(*filter(shutil.which, ['cc', 'node', 'npm']))"
)


@dataclass(frozen=True)
class Interpreter:
    version: str
    platform: str
    """As uv's --python-platform names it."""
    has_compiler: bool = False
    has_node: bool = False


def find_interpreter(docker: DockerClient, image_id: str, image_name: str) -> Interpreter:
    python, *programs = _run_probe(docker, image_id, "python3", "-I", "-S", "-c", _PROBE).split() or [""]
    version, _, system = python.partition(",")
    if system.count(",") != 2 or Version(version) < _OLDEST_PYTHON:
        raise LoadError(
            f"The image {image_name} cannot hold a sandbox: "
            f"it needs `python3`, version {_OLDEST_PYTHON} or later, on its path."
        )
    return Interpreter(
        version, wheel_platform(*system.split(",")), "cc" in programs, {"node", "npm"} <= {*programs}
    )


def find_npm_registry(docker: DockerClient, image_id: str) -> str:
    """The one that the image's npm would use. Ask only an image that holds no toolset's package."""
    return _run_probe(docker, image_id, "sh", "-c", "npm config get registry").strip()


def wheel_platform(machine: str, libc: str, libc_version: str) -> str:
    if libc != "glibc":
        return f"{machine}-unknown-linux-musl"
    minor = max(target for target in _GLIBC_TARGETS if target <= Version(libc_version).minor)
    return f"{machine}-manylinux_2_{minor}"


def check_python(version: str, required: str | None) -> None:
    if not required:
        return
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # Slow to import.

    try:
        fits = SpecifierSet(required).contains(version)
    except InvalidSpecifier:
        raise LoadError(f'requires-python is {required!r}, which is not a range such as ">=3.11".') from None
    if not fits:
        raise LoadError(
            f"The toolset requires Python {required}, and its image has {version}. "
            "Relax requires-python, or choose another image with image= or TOOLCELL_BASE_IMAGE."
        )


def _run_probe(docker: DockerClient, image_id: str, *command: str) -> str:
    container = docker.containers.create(
        image_id,
        entrypoint=list(command),
        name=f"toolcell-probe-{secrets.token_hex(6)}",
        labels={PROBE_LABEL: ""},
        network_mode="none",
        read_only=True,
        cap_drop=["ALL"],
        auto_remove=True,
        use_config_proxy=False,  # A proxy's password would show in `docker inspect`.
    )
    try:
        output = container.attach(stdout=True, stderr=False, stream=True)
        container.start()
        return b"".join(output).decode(errors="replace")
    except APIError as error:
        if command[0] in str(error.explanation):
            return ""
        raise
    finally:
        with suppress(APIError):  # Once started, it removes itself.
            container.remove(force=True)
