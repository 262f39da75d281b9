"""A root file system made from Debian's packages, for machines that reach a package mirror and no registry.

It imports no library, so that `scripts/setup` can run it while those and Docker are still being installed.
"""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from toolcell_proto.errors import UnavailableError

# Wheels such as numpy's count on the system for libstdc++.
PACKAGES = ("python3", "python-is-python3", "ca-certificates", "libstdc++6", "netbase", "tzdata")
# What a model reaches for in a shell.
PROGRAMS = ("curl", "git", "patch", "procps", "python3-pip", "python3-venv", "ripgrep", "unzip")

_FALLBACK_SUITE = "stable"
_APT_SOURCES = (Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list"))
_FIRST_WITH_PYTHON_311 = 12
# These run at the end. dpkg's own path-exclude would start a Python for each package, and take longer.
_CLEAN_UPS = (
    'cd "$1"/usr/share && find doc info locale man -type f ! -name copyright -delete',
    'rm -f "$1"/usr/lib/python3/dist-packages/distutils-precedence.pth',  # Python would run it at each start.
    'rm -rf "$1"/etc/apt/sources.list*',  # A mirror's URL may hold a password.
)


def write_root(archive: IO[bytes], extra_packages: Sequence[str] = (), mirror: str | None = None) -> None:
    """Write it as a tar archive."""
    if not shutil.which("mmdebstrap"):
        raise UnavailableError(
            "Building a base image needs mmdebstrap. Install it with "
            "`apt-get install mmdebstrap debian-archive-keyring`."
        )
    suite, sources = _choose_release()
    packages = ",".join([*PACKAGES, *PROGRAMS, *extra_packages])
    command = [
        *("mmdebstrap", "--variant=essential", f"--include={packages}"),
        "--dpkgopt=force-unsafe-io",  # No file needs syncing in a folder that is thrown away.
        *(f"--customize-hook={command}" for command in _CLEAN_UPS),
        *("--format=tar", "--", suite, "-", *([mirror] if mirror else sources)),
    ]
    built = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=archive, stderr=subprocess.PIPE)
    if built.returncode:
        stderr = "\n".join(built.stderr.decode(errors="replace").splitlines()[-8:])
        raise UnavailableError(
            "mmdebstrap could not build the base image. Check the packages' names, "
            f"or name a Debian mirror that this machine reaches with --mirror.\n{stderr}"
        )


def _choose_release() -> tuple[str, list[str]]:
    """On Debian, this machine's own release and mirror, since it has their keys and can reach them."""
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian" or int(system.get("VERSION_ID", 0)) < _FIRST_WITH_PYTHON_311:
        return _FALLBACK_SUITE, []
    return system["VERSION_CODENAME"], [str(path) for path in _APT_SOURCES if path.exists()][:1]
