"""The dependencies in a pyproject.toml, with the sources that uv and PDM give them."""

import re
from collections.abc import Iterator
from typing import Any

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects import poetry
from toolcell_runtime.bundles.projects.needs import Index, Need, parse_need, refuse_find_links
from toolcell_runtime.bundles.projects.project import Project, canonical, look_up, tables
from toolcell_runtime.bundles.projects.requirements_file import read_requirements_file

_PIP_INDEXES = re.compile(r"(?m)^(?:extra[-_])?index[-_]url *[=:](.*(?:\n[ \t]+\S.*)*)")
_DYNAMIC_FILES = {
    "": (
        "tool.setuptools.dynamic.dependencies.file",
        "tool.hatch.metadata.hooks.requirements_txt.files",
        "tool.hatch.metadata.hooks.requirements_txt.filename",
    ),
    "extra": (
        "tool.setuptools.dynamic.optional-dependencies.{}.file",
        "tool.hatch.metadata.hooks.requirements_txt.optional-dependencies.{}",
    ),
}


def read_pyproject(project: Project, workspace: Project, extra: str = "") -> Iterator[Need | Index]:
    """Its dependencies, or else those of one extra."""
    if project.problem:
        raise project.problem
    declared = list(_declared(project, extra))
    for each in declared or poetry.read_dependencies(project, extra):
        yield from _with_sources(each, project, workspace) if isinstance(each, Need) else [each]


def read_indexes(project: Project) -> Iterator[Index]:
    """Those that any package may come from."""
    uv_toml = project.folder / "uv.toml"
    for settings in (project.get("tool.uv", dict[str, Any]()), project.tree.read_toml(uv_toml)):
        urls = [look_up(settings, "index-url", ""), *look_up(settings, "extra-index-url", list[Any]())]
        urls += [each.get("url") for each in tables(settings, "index") if not each.get("explicit")]
        in_pyproject = settings == project.get("tool.uv", {})
        if settings.get("find-links") or settings.get("no-index"):
            raise refuse_find_links(project.place_of("find-links") if in_pyproject else "uv.toml")
        for url in map(str, filter(None, urls)):
            yield Index(project.place_of(url) if in_pyproject else "uv.toml", url)
    for source in (*tables(project.table, "tool.poetry.source"), *tables(project.table, "tool.pdm.source")):
        if (url := look_up(source, "url", "")) and source.get("priority") != "explicit":
            yield Index(project.place_of(url), url)
    for file in (project.folder / "pip.conf", project.folder / "pip.ini"):
        for setting in _PIP_INDEXES.findall(project.tree.read(file).decode(errors="replace")):
            yield from (Index(project.tree.name(file), url) for url in setting.split())


def read_constraints(project: Project) -> Iterator[Need]:
    for text in project.get("tool.uv.constraint-dependencies", list[Any]()):
        need = parse_need(project.place_of(str(text)), text, project.tree, project.folder)
        yield need._replace(is_constraint=True)


def _declared(project: Project, extra: str) -> Iterator[Need | Index]:
    extras = project.get("project.optional-dependencies", dict[str, Any]())
    listed: object
    if extra:
        listed = next((each for name, each in extras.items() if canonical(name) == canonical(extra)), [])
    else:
        listed = project.get("project", dict[str, Any]()).get("dependencies", [])
    if not isinstance(listed, list):
        raise LoadError(
            f'{project.place_of(extra or "dependencies")} must give a list, such as ["pandas>=2"].'
        )
    for text in listed:
        place = project.place_of(f'"{text}"')
        yield parse_need(
            place if ", line" in place else project.place_of(str(text)), text, project.tree, project.folder
        )
    for keys in (each.format(extra) for each in _DYNAMIC_FILES["extra" if extra else ""]):
        for name in filter(None, project.get(keys, list[Any]()) or [project.get(keys, "")]):
            file = project.tree.locate(project.folder, str(name))
            if not (file and project.tree.has(file)):
                raise LoadError(
                    f"{project.place_of(str(name))} takes dependencies from {name}, which is not a file "
                    "inside the project. Copy it in."
                )
            yield from read_requirements_file(project.tree, file)


def _with_sources(need: Need, project: Project, workspace: Project) -> Iterator[Need | Index]:
    name = need.requirement.name
    yield from poetry.read_indexes(project, name)
    for owner in (project, workspace):
        for key, given in owner.get("tool.uv.sources", dict[str, Any]()).items():
            if canonical(key) == name:
                for source in given if isinstance(given, list) else [given]:
                    yield from _from_uv_source(need, owner, key, source)
                if all(
                    look_up(each, "marker", "") for each in (given if isinstance(given, list) else [given])
                ):
                    yield need  # Where no marker holds, uv takes it from the index too.
                return
    yield poetry.with_source(need, project)


def _from_uv_source(need: Need, owner: Project, key: str, source: object) -> Iterator[Need | Index]:
    need = need._replace(place=owner.place_of(f"{key} = ", "{")).only_if(look_up(source, "marker", ""))
    if index := look_up(source, "index", ""):
        urls = [each.get("url") for each in tables(owner.table, "tool.uv.index") if each.get("name") == index]
        yield from (Index(need.place, str(urls[0] if urls else f"the index named {index}")), need)
    elif path := look_up(source, "path", ""):
        yield need.taken_from(path, owner.tree, owner.folder)
    else:  # A member of the workspace is known by its name.
        yield need._replace(origin=look_up(source, "git", "") or look_up(source, "url", "a workspace"))
