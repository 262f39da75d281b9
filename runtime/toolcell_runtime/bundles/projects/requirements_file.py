"""pip's requirements files. The libraries for them read only from disk, and expand the reader's variables."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects.needs import (
    UNNAMED,
    Index,
    Need,
    parse_need,
    refuse_find_links,
    without_login,
)
from toolcell_runtime.bundles.projects.tree import Tree

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_LINE_OPTIONS = re.compile(r"\s--(hash|config-settings|global-option)\b.*")
_LOCATION = re.compile(r"[./\\~$]|[\w+.-]+:|git@|[\w.-]+[/\\]|[^@\s]+\.(whl|zip|tar\.gz)$")
_EXTRAS_AND_MARKER = re.compile(r"(.*?)(\[[^\[\]]*\])?(\s*;\s.*|\s;.*)?")
_MAX_LINE_LENGTH = 2000  # Without its hashes.
_HARMLESS_OPTIONS = {
    *("--no-binary", "--only-binary", "--prefer-binary", "--pre"),
    *("--require-hashes", "--trusted-host", "--use-feature"),
}


def read_requirements_file(tree: Tree, file: Path, *, is_constraint: bool = False) -> Iterator[Need | Index]:
    pending = [(file, is_constraint)]
    for path, constrains in pending:
        for number, line in _logical_lines(tree.read(path)):
            place = f"{tree.name(path)}, line {number}"
            if len(line := _LINE_OPTIONS.sub("", line).strip()) > _MAX_LINE_LENGTH:
                raise LoadError(f"{place} is over {_MAX_LINE_LENGTH} characters long. Shorten it.")
            option, value = parts.groups() if (parts := _OPTION.fullmatch(line)) else ("", line)
            value = value.strip("\"'") if option else value
            if option in ("", "-e", "--editable"):
                yield _read_need(place, value, bool(option), tree, file.parent)._replace(
                    is_constraint=constrains
                )
            elif option in ("-r", "--requirement", "-c", "--constraint"):
                other = tree.locate(path.parent, value)
                if not (other and tree.has(other)):
                    raise LoadError(
                        f"{place} includes {without_login(value)}, which is not a file inside the project. "
                        "Copy it in, or remove the line."
                    )
                if (entry := (other, constrains or option in ("-c", "--constraint"))) not in pending:
                    pending.append(entry)
            elif option in ("-i", "--index-url", "--extra-index-url"):
                yield Index(place, value.partition(" ")[0])
                if re.search(r"\s(-i|-f|--(extra-)?index-url|--find-links)", value):
                    raise LoadError(
                        f"{place} names several places for packages. Give each a line of its own."
                    )
            elif option in ("-f", "--find-links", "--no-index"):
                raise refuse_find_links(place)
            elif option not in _HARMLESS_OPTIONS:
                raise LoadError(f"{place} has the option {option}, which toolcell does not know. Remove it.")


def _logical_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Without comments, and with a line that ends in a backslash joined to the next."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell's `>` writes.
    first, parts = 0, []
    for number, line in enumerate(
        [*data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines(), ""], 1
    ):
        first, line = first or number, _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield first, whole
            first, parts = 0, []


def _read_need(place: str, text: str, is_editable: bool, tree: Tree, folder: Path) -> Need:
    """pip starts a relative path where it is run, which is taken to be the first file's folder."""
    parts = _EXTRAS_AND_MARKER.fullmatch(text)
    if not parts or not (_LOCATION.match(text) or (is_editable and " @ " not in text)):
        return parse_need(place, text, tree, folder)
    origin, extras, marker = parts.groups("")
    egg = re.search(r"[#&]egg=([A-Za-z0-9][\w.]*(-[A-Za-z][\w.]*)*)", origin)
    need = parse_need(place, f"{egg[1] if egg else UNNAMED}{extras}{marker}", tree, folder)
    return need.taken_from(origin.partition("#")[0], tree, folder)
