"""What the readers of a project's files have in common."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects.project import canonical
from toolcell_runtime.bundles.projects.tree import Tree

UNNAMED = "unnamed-by-its-line"
"""Stands for the name of a requirement that is only a path or a URL."""
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


class Need(NamedTuple):
    """A requirement, and where the project takes it from."""

    place: str
    requirement: Requirement
    """With its canonical name, and no URL."""
    origin: str = ""
    """The URL or the path, as written. Empty for a package index."""
    folder: Path | None = None
    """Where that path leads, if it is inside the project."""
    is_constraint: bool = False

    def only_if(self, marker: Marker | str | None) -> "Need":
        if not marker:
            return self
        requirement = Requirement(str(self.requirement))
        own = requirement.marker
        requirement.marker = Marker(f"({own}) and ({marker})" if own else str(marker))
        return self._replace(requirement=requirement)

    def taken_from(self, origin: str, tree: Tree, folder: Path) -> "Need":
        """`folder` is where a relative path starts."""
        path = origin
        if origin.startswith("file:"):
            path = re.sub(r"^file:(//)?(/?\$\{PROJECT_ROOT\}/?)?", "", unquote(origin))
        is_url = re.match(r"[\w+.@-]+:|\{root:uri\}", path := path.replace("{root:uri}", "."))
        return self._replace(origin=origin, folder=None if is_url else tree.locate(folder, path))

    def refusal(self) -> LoadError:
        name = "a package" if self.requirement.name == UNNAMED else self.requirement.name
        return LoadError(
            f"{self.place} takes {name} from {without_login(self.origin)[:200]}. "
            "A sandbox gets packages only from the workers' index, or as source inside the project. Copy its "
            "source in and give that path, or give its name and version on an index that you trust."
        )


class Index(NamedTuple):
    place: str
    url: str


def parse_need(place: str, text: object, tree: Tree, folder: Path) -> Need:
    try:
        requirement = Requirement(str(text))
    except (InvalidRequirement, RecursionError):
        raise LoadError(
            f"{place} has {without_login(str(text))[:100]!r}, which is not a requirement. "
            'Write it as pip would, such as "pandas>=2".'
        ) from None
    url, requirement.url, requirement.name = requirement.url, None, canonical(requirement.name)
    need = Need(place, requirement)
    return need.taken_from(url, tree, folder) if url else need


def without_login(text: str) -> str:
    return _LOGIN.sub("", text)


def refuse_find_links(place: str) -> LoadError:
    return LoadError(
        f"{place} looks for packages outside an index, which the workers do not do. Publish them on your own "
        "index, and remove the option."
    )
