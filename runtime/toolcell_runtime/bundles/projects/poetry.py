"""Poetry's table of dependencies, which has a notation of its own."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.specifiers import SpecifierSet

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects.needs import Index, Need, parse_need
from toolcell_runtime.bundles.projects.project import Project, canonical, look_up, tables

_CLAUSE = re.compile(r"(\^|~=|~|[<>!=]=?)?\s*v?(\*|\d[\w.*!+-]*)")


def read_dependencies(project: Project, extra: str) -> Iterator[Need]:
    in_extra = {canonical(str(name)) for name in project.get(f"tool.poetry.extras.{extra}", list[Any]())}
    for name, entry in _entries(project):
        if name == "python" or (canonical(name) not in in_extra if extra else entry.get("optional")):
            continue
        place, extras = (
            project.place_of(f"{name} = "),
            ",".join(map(str, look_up(entry, "extras", list[Any]()))),
        )
        text = f"{name}[{extras}]{to_specifiers(str(entry.get('version', '*')), place)}"
        markers = [f"({marker})" for marker in _markers(entry, place) if marker]
        need = parse_need(
            place, text + ((markers and f"; {' and '.join(markers)}") or ""), project.tree, project.folder
        )
        yield _with_origin(need, entry, project)


def with_source(need: Need, project: Project) -> Need:
    """Since Poetry 2, the table may add a source to a dependency that `[project]` declares."""
    entries = [entry for name, entry in _entries(project) if canonical(name) == need.requirement.name]
    if len(entries) == 1 and not need.origin:
        return _with_origin(need, entries[0], project)
    return need


def read_indexes(project: Project, package: str) -> Iterator[Index]:
    urls = {str(each.get("name")): each.get("url") for each in tables(project.table, "tool.poetry.source")}
    for name, entry in _entries(project):
        source = look_up(entry, "source", "")
        if canonical(name) == package and source and source.lower() != "pypi":
            yield Index(project.place_of(f"{name} = "), str(urls.get(source) or f"the index named {source}"))


def to_specifiers(constraint: str, place: str) -> str:
    """Standard specifiers have no "or", so the last alternative is taken, which is usually the newest."""
    last = constraint.rpartition("|")[2]
    if _CLAUSE.sub("", last).strip(", "):
        raise LoadError(
            f'{place} has the versions {constraint[:100]!r}. Write them as in "^2.1" or ">=2,<4".'
        )
    clauses = []
    for operator, version in _CLAUSE.findall(last):
        if operator in ("^", "~") and (release := re.match(r"\d{1,20}(\.\d{1,20})*", version)):
            parts = [int(part) for part in release[0].split(".")]
            first_nonzero = next((index for index, part in enumerate(parts) if part), len(parts) - 1)
            raised = first_nonzero if operator == "^" else min(1, len(parts) - 1)
            limit = ".".join(map(str, [*parts[:raised], parts[raised] + 1]))
            clauses += [f">={version.removesuffix('.*')}", f"<{limit}"]
        elif version != "*":
            clauses.append(f"{'==' if operator in ('', '=') else operator}{version}")
    return ",".join(clauses)


def _entries(project: Project) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, given in project.get("tool.poetry.dependencies", dict[str, Any]()).items():
        for entry in given if isinstance(given, list) else [given]:
            yield name, entry if isinstance(entry, dict) else {"version": entry}


def _markers(entry: dict[str, Any], place: str) -> Iterator[str]:
    yield look_up(entry, "markers", "")
    if platform := look_up(entry, "platform", ""):
        yield f"sys_platform == {platform!r}"
    alternatives = []
    for python in filter(None, look_up(entry, "python", "").split("|")):
        clauses = [
            f"python_{'full_' * (each.version.count('.') > 1)}version {each.operator} {each.version!r}"
            for each in sorted(SpecifierSet(to_specifiers(python, place)), key=str)
        ]
        alternatives.append(" and ".join(clauses))
    yield " or ".join(alternatives) if all(alternatives) else ""


def _with_origin(need: Need, entry: dict[str, Any], project: Project) -> Need:
    if path := look_up(entry, "path", "") or look_up(entry, "file", ""):
        return need.taken_from(path, project.tree, project.folder)
    return need._replace(origin=look_up(entry, "git", "") or look_up(entry, "url", ""))
