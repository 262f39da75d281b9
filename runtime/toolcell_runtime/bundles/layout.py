"""Fits a toolset's files to the project around them: which hold tools, and what else they need."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_proto.wire.project import ADVICE, IMPORT_ROOTS, INSTALLED, import_path
from toolcell_runtime.bundles.contents import Contents
from toolcell_runtime.bundles.metadata import read_blocks
from toolcell_runtime.bundles.projects.project import BUILD_FILES, MANIFESTS, Project, canonical
from toolcell_runtime.bundles.projects.tree import Tree
from toolcell_runtime.bundles.python import (
    check_encodings,
    find_module,
    find_tool_modules,
    imported_names,
    required_imports,
    with_imported,
    without_tests,
)

if TYPE_CHECKING:
    from toolcell_runtime.bundles.projects.dependencies import Dependencies

Follower = Callable[[Sequence[Path], Callable[[str], bool]], None]
"""Adds what the files import from these folders, but for the names that the function says are provided."""

_IN_EVERY_SANDBOX = {*sys.stdlib_module_names, "toolcell", "pydantic", "pydantic_core", "jsonschema"}
_USES_PACKAGES_UNSEEN = re.compile(
    rb"\b(importlib|__import__|pkgutil|subprocess|os\.system|zoneinfo|EmailStr|NameEmail)\b"
)
_SAMPLES = re.compile(r"(docs?|examples?)/")


class Layout:
    def __init__(
        self,
        contents: Contents,
        tree: Tree,
        home: Path | None = None,
        whole_folder: Path | None = None,
        start: str = ".",
        follow: Follower = lambda *_: None,
    ) -> None:
        """`home` is the folder of the tools' project. `whole_folder` is the one that `contents` is a copy of,
        if it is. `start` is the file or the folder, in the bundle, that the caller named.
        """
        self.contents, self._files = contents, contents.files
        self._whole_folder, self._start, self._follow = whole_folder, start, follow
        self._workspace = Project(tree, tree.root)
        self._home = self._workspace if home in (None, tree.root) else Project(tree, home or tree.root)
        self._known = [
            self._home,
            self._workspace,
            *(Project(tree, each) for each in self._workspace.members()),
        ]
        self._roots = self._roots_in_bundle(self._known)

    @classmethod
    def in_memory(cls, contents: Contents) -> Self:
        root = Path("/bundle")
        return cls(contents, Tree(root, dict(contents.files)), whole_folder=root)

    def find_modules(self, name: str) -> tuple[str, ...]:
        """The files to execute."""
        if self._start in self._files or (len(self._files) == 1 and min(self._files).endswith(".py")):
            module = self._start if self._start in self._files else min(self._files)
            check_encodings({path: self._files[path] for path in with_imported(self._files, [module])})
            return (module,)
        beneath = "" if self._start == "." else f"{self._start}/"
        # The samples in a project's manual are not its tools, unless it has no others.
        is_project = self._whole_folder == self._home.folder and self._home.has_any(BUILD_FILES)
        without_samples = {path: data for path, data in self._files.items() if not self._is_sample(path)}
        for files in [without_samples, self._files] if is_project else [self._files]:
            if modules := [
                path for path in find_tool_modules(files, self._roots) if path.startswith(beneath)
            ]:
                return tuple(modules)
        raise LoadError(
            f"No tools in {name}: none of its Python files uses `@tool` from `from toolcell import tool`."
        )

    def complete(self, modules: Sequence[str]) -> dict[str, Any]:
        """Add the project's code and metadata to the bundle. Returns the fields that say what to install."""
        listed, _ = read_blocks(self._files, with_imported(self._files, modules, self._roots))
        names = {_name_in(each) for each in listed or ()} - {self._home.name}
        self._add_code(self._known, names)
        reached = with_imported(self._files, modules, self._roots)
        listed, pythons = read_blocks(self._files, reached)
        projects, fields, advice = [self._home], dict[str, Any](), ""

        if listed is not None:
            listed = {each for each in listed if not self._is_own(_name_in(each))}
        elif any(each.has_any(MANIFESTS) for each in self._known) and self._may_need_packages(reached):
            advice = (
                "Add the package that provides it to the dependencies in pyproject.toml or requirements.txt."
            )
            try:
                found = self._read_dependencies(modules)
            except LoadError as error:
                if self._lacks(reached, lambda _, source: required_imports(source)):
                    raise
                advice = f"The project's dependencies are not installed. {error}"
            else:
                projects, listed = list(found.projects.values()), set(found.packages)
                pythons |= found.pythons
                self._roots = self._roots_in_bundle([*self._known, *projects])
                self._add_code(projects, ())
                if listed:
                    fields = {"constraints": found.constraints, "indexes": found.indexes}
                    fields["own_packages"] = sorted(found.own - _IN_EVERY_SANDBOX)
        if len(listed or ()) > MAX_DEPENDENCIES:
            raise LoadError(
                f"A toolset may declare at most {MAX_DEPENDENCIES} dependencies. List those that the tools "
                "need in pyproject.toml, or in a `# /// script` block."
            )
        self._add_metadata(projects, advice, self._may_need_packages(reached))
        return fields | {
            "dependencies": sorted(listed or ()),
            "requires_python": ",".join(sorted(pythons)) or None,
        }

    def _read_dependencies(self, modules: Sequence[str]) -> "Dependencies":
        from toolcell_runtime.bundles.projects.dependencies import Dependencies  # Its imports take time.

        files = [self._whole_folder / module for module in modules] if self._whole_folder else []
        members = [
            each for each in self._known[2:] if any(file.is_relative_to(each.folder) for file in files)
        ]
        return Dependencies([self._home, *members], self._workspace, self._known)

    def _roots_in_bundle(self, projects: Sequence[Project]) -> list[str]:
        if not (folder := self._whole_folder):
            return []
        inside = {
            root.relative_to(folder).as_posix()
            for each in projects
            for root in each.roots
            if folder in root.parents
        }
        sources = without_tests(self._files)
        roots = sorted(root for root in inside if any(path.startswith(f"{root}/") for path in sources))
        return [root for root in roots if root != "src" or not _is_imported_as_src(sources)]

    def _add_code(self, projects: Sequence[Project], packages: Sequence[str] | set[str]) -> None:
        """Bring the projects' modules that the files import, unless they are among `packages`."""
        folder, paths = self._whole_folder, self._import_paths()
        roots = [
            root for each in projects for root in each.roots if not (folder and root.is_relative_to(folder))
        ]
        self._follow(
            list(dict.fromkeys(roots)),
            lambda name: (
                canonical(name.partition(".")[0]) in packages or bool(find_module(name, paths.__contains__))
            ),
        )

    def _add_metadata(self, projects: Sequence[Project], advice: str, may_be_read: bool) -> None:
        named = [each for each in projects if each.name and may_be_read]
        for project in named:
            self._files.update({f"{INSTALLED}/{path}": data for path, data in project.dist_info().items()})
        if self._roots or named or "/" in self._start:
            self._files[IMPORT_ROOTS] = "\n".join(self._roots).encode()
        if advice:
            self._files[ADVICE] = advice.encode()

    def _may_need_packages(self, reached: Sequence[str]) -> bool:
        """If not, the project's dependencies are of no use to the tools, and must not stand in their way."""
        is_unseen = any(_USES_PACKAGES_UNSEEN.search(self._files[path]) for path in reached)
        return is_unseen or self._lacks(reached, imported_names)

    def _lacks(self, reached: Sequence[str], imports: Callable[[str, bytes], set[str]]) -> bool:
        paths = self._import_paths()
        return any(
            (top := name.partition(".")[0])
            and top not in _IN_EVERY_SANDBOX
            and not find_module(name, paths.__contains__)
            for path in reached
            for name in imports(path, self._files[path])
        )

    def _import_paths(self) -> set[str]:
        return {*self._files, *(import_path(path, self._roots) for path in self._files)}

    def _is_own(self, package: str) -> bool:
        has_code = find_module(package.replace("-", "_"), self._import_paths().__contains__)
        return bool(has_code) and any(each.name == package for each in self._known)

    def _is_sample(self, path: str) -> bool:
        return bool(_SAMPLES.match(path)) and f"{path.partition('/')[0]}/__init__.py" not in self._files


def _name_in(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement)[0])


def _is_imported_as_src(sources: dict[str, bytes]) -> bool:
    """Some projects treat `src` as their package."""
    return any(
        re.search(rb"(?m)^\s*(from|import) src\b", source)
        or (path.startswith("src/") and re.search(rb"(?m)^from \.{%d}" % path.count("/"), source))
        for path, source in sources.items()
    )
