"""A toolset's dependencies, unpacked on the worker without running any of their code.

uv takes only wheels here, since building from source runs the package. Only names are taken, since a URL
or a path would let a toolset make the worker fetch or read whatever it likes. Which index serves the
names is the operator's choice, made in uv's own configuration.
"""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from uv import find_uv_bin

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_workers.engine.images.interpreter import Interpreter

if TYPE_CHECKING:
    from packaging.requirements import Requirement

MAX_DEPENDENCY_LENGTH = 300
MAX_INSTALL_SECONDS = 900

RUNNER_DEPENDENCY = "pydantic>=2.14,<3 jsonschema>=4.18,<5"

# uv writes the worker's interpreter into each script: on one line, or on three if the path is awkward.
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec'[^\n]*\n' '''|[^\n]*python[^\n]*)\n")
# Only its log tells that uv has passed over a release. A test fails if a new uv words that differently.
_UNUSABLE = re.compile(
    r"Found candidate for package (\S+) with range (.+) after \d+ steps: (\S+) version\n"
    r".*Returning incompatible"
)
_LOG_LINE = re.compile(r"(?m)^(?:TRACE|DEBUG|INFO|WARN|Using \w+ \S+ (?:interpreter|environment)) .*\n")
_CHOSEN = re.compile(r"(?m)^ \+ (\S+)==(\S+)")
_NO_SOLUTION = 1  # uv's exit status when the request, and not the index or the machine, is at fault.


def check_dependencies(declared: Sequence[str]) -> tuple[str, ...]:
    """The dependencies in one spelling and order, so that equal lists share an image."""
    if len(declared) > MAX_DEPENDENCIES:
        raise LoadError(f"The toolset has {len(declared)} dependencies, and the limit is {MAX_DEPENDENCIES}.")
    requirements = map(_parse, declared)
    # A script may list toolcell in order to run on its own. Every sandbox has that already.
    return tuple(sorted({str(requirement) for requirement in requirements if requirement.name != "toolcell"}))


class Release(NamedTuple):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Resolution(NamedTuple):
    chosen: list[Release]
    passed_over: dict[Release, bool]
    """Those that uv would have preferred and could not use, and whether each was asked for exactly."""
    failure: LoadError | None


def unpack_wheels(
    dependencies: Sequence[str], interpreter: Interpreter, target: Path, uv_options: Sequence[str] = ()
) -> None:
    if failure := run_uv(dependencies, interpreter, target, uv_options).failure:
        raise failure


def run_uv(
    dependencies: Sequence[str],
    interpreter: Interpreter,
    target: Path,
    uv_options: Sequence[str],
    more_wheels: Sequence[Path] = (),
    *,
    dry_run: bool = False,
) -> Resolution:
    """`more_wheels` are folders, whose wheels count as the index's own."""
    command = [
        *(find_uv_bin(), "pip", "install", "--color=never", f"--target={target}", *["--dry-run"] * dry_run),
        *("--only-binary=:all:", "--no-sources", "--link-mode=copy", *uv_options),
        f"--python={sys.executable}",
        f"--python-version={interpreter.version}",
        f"--python-platform={interpreter.platform}",
        *("--", *RUNNER_DEPENDENCY.split(), *dependencies),
    ]
    env = {
        **os.environ,
        "UV_COMPILE_BYTECODE": "0",  # The image's own Python does that.
        "RUST_LOG": "uv_resolver::resolver=debug,uv_resolver::candidate_selector=trace",
    }
    if more_wheels:
        links = [env.get("UV_FIND_LINKS"), *(folder.as_uri() for folder in more_wheels)]
        env["UV_FIND_LINKS"] = ",".join(filter(None, links))
    try:
        uv = subprocess.run(
            command,
            cwd="/",  # The user's and the system's uv.toml count, and not that of some project around us.
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=MAX_INSTALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"Fetching the dependencies took over {MAX_INSTALL_SECONDS} s.") from None
    message, failure = _LOG_LINE.sub("", uv.stderr).strip(), None
    if uv.returncode == _NO_SOLUTION:
        failure = LoadError(
            f"The dependencies cannot be installed for Python {interpreter.version} on "
            f"{interpreter.platform}. Check their names and versions.\n{message}"
        )
    elif uv.returncode:
        raise UnavailableError(
            "The worker could not fetch the dependencies. Check that it reaches its package index, "
            f"which UV_DEFAULT_INDEX or uv.toml sets.\n{message}"
        )
    for script in filter(Path.is_file, target.glob("bin/*")):
        script.write_bytes(_SHEBANG.sub(b"#!/usr/bin/env python3\n", script.read_bytes()))
    passed_over = {
        Release(name, version): wanted == f">={version}, <{version}+"
        for name, wanted, version in _UNUSABLE.findall(uv.stderr)
    }
    return Resolution([Release(*each) for each in _CHOSEN.findall(message)], passed_over, failure)


def read_requirement(text: str) -> "Requirement | None":
    """None if it is not one."""
    from packaging.requirements import InvalidRequirement, Requirement  # Slow to import.
    from packaging.utils import canonicalize_name

    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError):
        return None
    # This also takes the dots out of a name such as "x.tar.gz", which uv would read as a file.
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _parse(text: str) -> "Requirement":
    if len(text) > MAX_DEPENDENCY_LENGTH:
        raise LoadError(f"The dependency {text[:40]!r}... is over {MAX_DEPENDENCY_LENGTH} characters long.")
    requirement = read_requirement(text)
    if requirement is None or (requirement.url and requirement.name != "toolcell"):
        raise LoadError(
            f'The dependency {text!r} is refused. Name a package on the index, as in "pandas>=2": '
            "URLs, paths and options are not accepted."
        )
    return requirement
