"""Works out what to install for a project, from all the files that have a say.

A name that the project takes from a path or a URL is never asked of an index, where it could be a stranger's.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects.locks import LOCKS, read_lock
from toolcell_runtime.bundles.projects.needs import Index, Need, without_login
from toolcell_runtime.bundles.projects.poetry import to_specifiers
from toolcell_runtime.bundles.projects.project import Project, canonical
from toolcell_runtime.bundles.projects.pyproject import read_constraints, read_indexes, read_pyproject
from toolcell_runtime.bundles.projects.requirements_file import read_requirements_file

RUNNER_VERSIONS = {"pydantic": ">=2.14,<3", "jsonschema": ">=4.18,<5"}
"""The tools share a process with the sandbox's runner, and so share these."""
_SAME_MAJOR_VERSION = {"pydantic": "==2.*", "jsonschema": "==4.*"}
_FOLLOW_PYDANTIC = {"pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"}
# `pip freeze` lists these with no marker on Windows, macOS and old Ubuntu.
_NOT_FOR_A_SANDBOX = ("pywin32", "pypiwin32", "pywinpty", "windows-curses", "pkg-resources", "toolcell")
_MAX_NEEDS = 10_000


class Dependencies:
    """Raises LoadError for what cannot be honoured."""

    def __init__(self, projects: Sequence[Project], workspace: Project, known: Sequence[Project]) -> None:
        """`projects` hold the tools. The others that are `known` count once one of them is asked for."""
        self.projects: dict[Path, Project] = {}
        self.indexes: dict[str, str] = {}
        self.pythons: set[str] = set()
        self.lifted_pins: dict[str, str] = {}
        """What to tell the user, for each of the runner's libraries whose pin gives way."""
        self._workspace, self._tree = workspace, workspace.tree
        self._known = {each.name: each for each in known if each.name}
        self._needs: list[Need] = []
        self._followed: set[tuple[Path, str, str]] = set()
        try:
            self._add(read_indexes(workspace))
            self._add(read_constraints(workspace))
            for project in projects:
                self._read_manifests(project)
            self._settle()
        except (InvalidMarker, InvalidSpecifier, RecursionError) as error:
            raise LoadError(
                f"{self._tree.name(projects[0].file)} has a marker or versions that cannot be read. "
                f"Correct them.\n{str(error)[:300]}"
            ) from None

    def _read_manifests(self, project: Project) -> None:
        """Beside a pyproject.toml that has dependencies, requirements.txt only pins them."""
        self._follow(project, [""], None)
        file = project.folder / "requirements.txt"
        has_own = any(read_pyproject(project, self._workspace))
        if self._tree.has(file) and not (has_own and self._workspace.has_any(LOCKS)):
            lines = list(read_requirements_file(self._tree, file))
            pins_only = has_own and not any(isinstance(each, Need) and each.folder for each in lines)
            self._add(
                each._replace(is_constraint=True) if pins_only and isinstance(each, Need) else each
                for each in lines
            )

    def _follow(self, project: Project, extras: Iterable[str], marker: Marker | None) -> None:
        if self.projects.setdefault(project.folder, project) is project and project.name:
            self._known.setdefault(project.name, project)
        for extra in extras:
            # An extra that leads back to itself does so under a longer marker, which adds nothing.
            earlier = [each[2] for each in self._followed if each[:2] == (project.folder, extra)]
            if any(each in str(marker or "") for each in earlier):
                continue
            self._followed.add((project.folder, extra, str(marker or "")))
            self._add(read_indexes(project))
            needs = read_pyproject(project, self._workspace, extra)
            self._add(each.only_if(marker) if isinstance(each, Need) else each for each in needs)
        place = project.place_of("python")
        python = project.get("project.requires-python", "")
        python = python or to_specifiers(project.get("tool.poetry.dependencies.python", ""), place)
        self.pythons.update(map(str, SpecifierSet(python)))

    def _add(self, items: Iterable[Need | Index]) -> None:
        for item in items:
            if isinstance(item, Index):
                self.indexes.setdefault(without_login(item.url), item.place)
            elif local := self._find_local(item):
                if not item.is_constraint:
                    self._follow(local, ["", *sorted(item.requirement.extras)], item.requirement.marker)
            elif not (name := item.requirement.name).startswith("pyobjc") and name not in _NOT_FOR_A_SANDBOX:
                self._needs.append(item)
                if len(self._needs) > _MAX_NEEDS:
                    raise LoadError(f"{item.place} is past the limit of {_MAX_NEEDS:,} requirements.")

    def _find_local(self, need: Need) -> Project | None:
        if need.folder and need.folder in self.projects:
            return self.projects[need.folder]
        if need.folder and any(self._tree.glob(need.folder, each) for each in ("pyproject.toml", "setup.*")):
            return Project(self._tree, need.folder)
        return self._known.get(need.requirement.name)

    def _settle(self) -> None:
        self.own = {each.name for each in self.projects.values() if each.name}
        packages = (
            self._tree.glob(root, "*/__init__.py") for each in self.projects.values() for root in each.roots
        )
        has = self.own | {canonical(file.parent.name) for files in packages for file in files if not self.own}
        wanted = {each.requirement.name for each in self._needs if not each.is_constraint} - has
        for file in (self._workspace.folder / name for name in LOCKS):
            if self._tree.has(file):
                self._add(locked := list(read_lock(self._tree, file, sorted(wanted))))
                wanted |= {each.requirement.name for each in locked if isinstance(each, Need)}
                break
        needs = [each for each in self._needs if each.requirement.name not in has]
        for need in needs:
            if need.origin and need.requirement.name in wanted:
                raise need.refusal()
        _check_pins(needs)
        self.packages = sorted({_fit_runner(each) for each in needs if not each.is_constraint})
        self.constraints = sorted(set(_constraints(needs)))
        for need in filter(_excludes_runner, needs):
            name, versions = need.requirement.name, need.requirement.specifier
            self.lifted_pins.setdefault(
                name,
                f"{need.place} asks for {name}{versions}, but the tools get {name}{RUNNER_VERSIONS[name]}, "
                "since they share their process with toolcell. Upgrade it, to test what will run.",
            )


def _constraints(needs: Iterable[Need]) -> Iterator[str]:
    for need in filter(lambda each: each.is_constraint, needs):
        if need.origin:  # No version fits, so a dependency that names it fails rather than fetch another.
            yield f"{need.requirement.name}<0"
        elif need.requirement.specifier:
            yield _fit_runner(need, extras=False)


def _check_pins(needs: Sequence[Need]) -> None:
    pins = {
        each.requirement.name: each for each in needs if each.is_constraint and not each.requirement.marker
    }
    for need in needs:
        pin, wanted = pins.get(need.requirement.name), need.requirement
        if pin and not wanted.marker and (pin.requirement.specifier & wanted.specifier).is_unsatisfiable():
            raise LoadError(
                f"{need.place} asks for {wanted}, but {pin.place} has {pin.requirement}. "
                "Bring that up to date, as with `uv lock`, `poetry lock` or `pip-compile`."
            )


def _excludes_runner(need: Need) -> bool:
    name, versions = need.requirement.name, need.requirement.specifier
    return name in RUNNER_VERSIONS and (versions & RUNNER_VERSIONS[name]).is_unsatisfiable()


def _fit_runner(need: Need, *, extras: bool = True) -> str:
    """An older release of the runner's libraries gives way to a newer one of the same major version."""
    requirement = Requirement(str(need.requirement))
    name, versions = requirement.name, requirement.specifier
    requirement.extras = requirement.extras if extras else set()
    if name in _FOLLOW_PYDANTIC:
        requirement.specifier = SpecifierSet()
    elif _excludes_runner(need):
        if not (versions & _SAME_MAJOR_VERSION[name]).is_unsatisfiable():
            requirement.specifier = SpecifierSet()
        elif not requirement.marker or requirement.marker.evaluate({"sys_platform": "linux"}):
            way = ", and import the old interface from `pydantic.v1`" if name == "pydantic" else ""
            raise LoadError(
                f"{need.place} asks for {name}{versions}, but tools share their process with "
                f"{name}{RUNNER_VERSIONS[name]}, which checks their arguments. Allow that version{way}."
            )
    return str(requirement)
