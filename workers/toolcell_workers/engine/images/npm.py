"""A toolset's npm packages, and the Node that runs them."""

import re
from collections.abc import Sequence

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_workers.engine.images.wheels import MAX_DEPENDENCY_LENGTH

OFFICIAL_NODE = "node:24-slim"
DEBIAN_NODE_BASE = "toolcell-base:node"
"""Where the engine has it, it takes the place of the Debian base for toolsets that need Node."""
NODE_REMEDY = (
    "The toolset needs Node. Choose a base image that has node and npm, or make one from Debian's packages: "
    f"`toolcell build-base --package npm --tag {DEBIAN_NODE_BASE}`."
)

_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_PACKAGE = re.compile(rf"(?P<name>(?:@{_WORD}/)?{_WORD})(?:@[A-Za-z0-9^~<>=*][A-Za-z0-9^~<>=*|+. -]*)?")
_ARCHIVE = re.compile(r"\.(tgz|tar|tar.gz)$", re.IGNORECASE)  # npm takes such a name or tag for a file.


def check_npm_packages(declared: Sequence[str]) -> tuple[str, ...]:
    """The packages in one order, so that equal lists share an image."""
    if len(declared) > MAX_DEPENDENCIES:
        raise LoadError(f"The toolset has {len(declared)} npm packages, and the limit is {MAX_DEPENDENCIES}.")
    by_name: dict[str, str] = {}
    for text in declared:
        if len(text) > MAX_DEPENDENCY_LENGTH:
            raise LoadError(
                f"The npm package {text[:40]!r}... is over {MAX_DEPENDENCY_LENGTH} characters long."
            )
        if not (package := _PACKAGE.fullmatch(text)) or _ARCHIVE.search(text):
            raise LoadError(
                f'The npm package {text!r} is refused. Name a package in the registry, as in "name@^2": '
                "URLs, git, paths, aliases and options are not accepted."
            )
        if (other := by_name.setdefault(package["name"], text)) != text:
            raise LoadError(f"The npm packages {other!r} and {text!r} have one name. Keep one of them.")
    return tuple(sorted(by_name.values()))
