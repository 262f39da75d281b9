"""The versions in a uv.lock or a poetry.lock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from toolcell_runtime.bundles.projects.needs import Index, Need, parse_need
from toolcell_runtime.bundles.projects.project import canonical, look_up, tables
from toolcell_runtime.bundles.projects.tree import Tree

LOCKS = ("uv.lock", "poetry.lock")


def read_lock(tree: Tree, file: Path, wanted: Iterable[str]) -> Iterator[Need | Index]:
    """A constraint for each wanted package and all that it may need, which leaves out development tools."""
    locked = defaultdict(list)
    for package in tables(tree.read_toml(file), "package"):
        locked[canonical(str(package.get("name")))].append(package)
    place, names = tree.name(file), list(wanted)
    for name in names:
        versions = locked.pop(name, [])
        for package in versions:
            names += map(canonical, _needed_by(package))
            marker = _marker(package) if len(versions) > 1 else ""
            if len(versions) == 1 or marker:  # An old poetry.lock does not say which version is for what.
                text = f"{name}=={package.get('version', 0)}{marker and f'; {marker}'}"
                need = parse_need(place, text, tree, file.parent)
                yield from _with_source(need._replace(is_constraint=True), look_up(package, "source", {}))


def _needed_by(package: dict[str, Any]) -> Iterator[str]:
    yield from look_up(package, "dependencies", dict[str, Any]())
    yield from (str(each.get("name")) for each in tables(package, "dependencies"))
    for extra in look_up(package, "optional-dependencies", dict[str, Any]()):
        yield from (str(each.get("name")) for each in tables(package, f"optional-dependencies.{extra}"))


def _marker(package: dict[str, Any]) -> str:
    if markers := look_up(package, "resolution-markers", list[Any]()):
        return " or ".join(f"({each})" for each in markers)
    return look_up(package, "markers", "") or look_up(package, "markers.main", "")


def _with_source(need: Need, source: dict[str, Any]) -> Iterator[Need | Index]:
    if index := source.get("registry") or (source.get("type") == "legacy" and source.get("url")):
        yield from (Index(need.place, str(index)), need)
    else:
        yield need._replace(origin=str(source.get("url") or next(iter(source.values()), "")))
