"""What a project says about the versions of its packages, and about where they may come from."""

import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from uv import find_uv_bin

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_workers.engine.images.wheels import read_requirement

_UV_SECONDS = 30


class Restrictions(NamedTuple):
    constraints: tuple[str, ...] = ()
    own_packages: tuple[str, ...] = ()

    @classmethod
    def of(cls, toolset: ToolsetSource) -> Self:
        """Raises LoadError if the project takes packages from an index that this worker does not use."""
        for url, place in toolset.indexes.items():
            if _bare(url) not in _known_indexes():
                raise LoadError(
                    f"{place} takes packages from {url}, which the workers do not use. On another index the "
                    "same names could be a stranger's. Add it to UV_INDEX or uv.toml on the workers, or "
                    "remove it from the project."
                )
        return cls(tuple(map(_checked, toolset.constraints)), tuple(map(_checked, toolset.own_packages)))

    @property
    def key(self) -> list[str]:
        """What sets the image apart from others that have the same dependencies."""
        return [f"{field} {line}" for field, lines in self._asdict().items() for line in lines]

    def uv_options(self, folder: Path) -> list[str]:
        """Writes the files that they name into `folder`."""
        files = {"constraints": self.constraints, "excludes": self.own_packages}
        for option, lines in files.items():
            (folder / option).write_text("\n".join(lines), "utf-8")
        return [f"--{option}={folder / option}" for option, lines in files.items() if lines]


def _checked(text: str) -> str:
    """In a requirements file, uv would obey an option, fetch a URL and expand a variable."""
    if (requirement := read_requirement(text)) and not requirement.url:
        with suppress(RecursionError):  # A marker may be nested deeply.
            if (line := str(requirement)).isprintable() and not {*"$\\#"} & {*line}:
                return line
    raise LoadError(f"The constraint {text[:80]!r} is refused. It may have a name, versions and a marker.")


@cache
def _known_indexes() -> set[str]:
    """The worker's own, and the public one, of which the worker's are taken to be mirrors."""
    from toolcell_workers.network.indexes import find_indexes

    command = [find_uv_bin(), "pip", "compile", "-", "--offline", "--no-config", "--no-header"]
    try:
        defaults = subprocess.check_output(
            [*command, "--emit-index-url", f"--python={sys.executable}", "--no-cache"],
            env={},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_UV_SECONDS,
        )
        return {_bare(defaults.split()[-1]), *(_bare(str(index.url)) for index in find_indexes())}
    except subprocess.SubprocessError:
        raise UnavailableError("uv could not list the worker's package indexes. Check its uv.toml.") from None


def _bare(url: str) -> str:
    return url.removeprefix("file:").strip("/").lower()
