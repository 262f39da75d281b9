"""Fits a toolset's files to the project around them: which hold tools, and what else they need."""

import logging
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_proto.wire.project import ADVICE, IMPORT_ROOTS, INSTALLED, import_path
from toolcell_runtime.bundles.contents import Contents
from toolcell_runtime.bundles.metadata import read_blocks
from toolcell_runtime.bundles.projects.project import BUILD_FILES, MANIFESTS, Project, canonical, name_in
from toolcell_runtime.bundles.projects.tree import Tree
from toolcell_runtime.bundles.python import (
    check_encodings,
    find_module,
    find_tool_modules,
    required_imports,
    with_imported,
    without_tests,
)

if TYPE_CHECKING:
    from toolcell_runtime.bundles.projects.dependencies import Dependencies

Follower = Callable[[Sequence[Path], Callable[[str], bool]], None]
"""Adds what the files import from these folders, but for the names that the function says are provided."""

log = logging.getLogger(__name__)

_PYDANTIC_NEEDS = ("pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")
_IN_EVERY_SANDBOX = {*sys.stdlib_module_names, "toolcell", "jsonschema", "pydantic", *_PYDANTIC_NEEDS}
_USES_PACKAGES_UNSEEN = re.compile(
    rb"\b(importlib|__import__|pkgutil|subprocess|os\.system|zoneinfo|EmailStr|NameEmail)\b"
)
_MAY_USE_ANY_PACKAGE = re.compile(
    rb"\b(import_module|__import__|entry_points|iter_modules|sys\.executable|EmailStr|NameEmail)\b"
    rb"|[\"']python3?\b"
)
_SAMPLES = re.compile(r"(docs?|examples?)/")


class Layout:
    def __init__(
        self,
        contents: Contents,
        tree: Tree,
        home: Path | None = None,
        workspace: Path | None = None,
        whole_folder: Path | None = None,
        start: str = ".",
        follow: Follower = lambda *_: None,
    ) -> None:
        """`home` is the folder of the tools' project, and `workspace` that of the uv workspace around it.
        `whole_folder` is the one that `contents` is a copy of, if it is. `start` is the file or the folder,
        in the bundle, that the caller named.
        """
        self.contents, self._files = contents, contents.files
        self._whole_folder, self._start, self._follow = whole_folder, start, follow
        self._set_projects(tree, home or tree.root, workspace or tree.root)

    def _set_projects(self, tree: Tree, home: Path, workspace: Path) -> None:
        self._workspace = Project(tree, workspace)
        self._home = self._workspace if home == workspace else Project(tree, home)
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

    def complete(self, modules: Sequence[str], *, has_image: bool) -> dict[str, Any]:
        """Add the project's code and metadata to the bundle. Returns the fields that say what to install."""
        listed, _ = read_blocks(self._files, with_imported(self._files, modules, self._roots))
        self._add_code(self._known, {name_in(each) for each in listed or ()} - {self._home.name})
        reached = with_imported(self._files, modules, self._roots)
        listed, pythons = read_blocks(self._files, reached)
        projects, fields = [self._home], dict[str, Any]()

        if listed is not None:
            listed = {each for each in listed if not self._is_own(name_in(each))}
        elif found := self._find_dependencies(modules, reached, has_image):
            projects, listed = list(found.projects.values()), set(found.packages)
            pythons |= found.pythons
            self._roots = self._roots_in_bundle([*self._known, *projects])
            self._add_code(projects, ())
            for message in found.lifted_pins.values():
                log.warning("%.500s", message)
            if listed:
                fields = {"constraints": found.constraints, "indexes": found.indexes}
                fields["own_packages"] = sorted(found.own - _IN_EVERY_SANDBOX)
        if len(listed or ()) > MAX_DEPENDENCIES:
            raise LoadError(
                f"A toolset may declare at most {MAX_DEPENDENCIES} dependencies. List those that the tools "
                "need in pyproject.toml, or in a `# /// script` block."
            )
        self._add_metadata(projects, self._may_need_packages(reached))
        return fields | {
            "dependencies": sorted(listed or ()),
            "requires_python": ",".join(sorted(pythons)) or None,
        }

    def _find_dependencies(
        self, modules: Sequence[str], reached: Sequence[str], has_image: bool
    ) -> "Dependencies | None":
        """The project's, if the tools may use them. Tools that only sit in a project do not wait for them."""
        if not self._home.has_any(MANIFESTS) and not has_image and self._lacks(reached, with_optional=False):
            self._look_for_inner_project(modules)
        if not (any(each.has_any(MANIFESTS) for each in self._known) and self._may_need_packages(reached)):
            return None
        try:
            found = self._read_dependencies(modules)
        except LoadError as error:
            if self._lacks(reached, with_optional=False) and not has_image:  # An image may have them.
                raise
            self._files[ADVICE] = f"The project's dependencies are not installed. {error}".encode()
            return None
        code = b"\n".join(self._files[path] for path in reached)
        if not (self._lacks(reached, with_optional=True) or _may_use_unimported(code, found.packages)):
            return None
        self._files[ADVICE] = (
            b"Add the package that provides it to the dependencies in pyproject.toml or requirements.txt."
        )
        return found

    def _look_for_inner_project(self, modules: Sequence[str]) -> None:
        """A repository may be no project itself, and have all its tools in one."""
        if self._whole_folder and modules:
            tree = self._home.tree
            for parent in reversed(Path(posixpath.commonpath(modules), "any").parents):
                if Project(tree, folder := self._whole_folder / parent).has_any(MANIFESTS):
                    self._set_projects(tree, folder, folder)
                    return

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

    def _add_metadata(self, projects: Sequence[Project], may_be_read: bool) -> None:
        named = [each for each in projects if each.name and may_be_read]
        for project in named:
            self._files.update({f"{INSTALLED}/{path}": data for path, data in project.dist_info().items()})
        if self._roots or named or "/" in self._start:
            self._files[IMPORT_ROOTS] = "\n".join(self._roots).encode()

    def _may_need_packages(self, reached: Sequence[str]) -> bool:
        """If not, the project's files need not even be read."""
        is_unseen = any(_USES_PACKAGES_UNSEEN.search(self._files[path]) for path in reached)
        return is_unseen or self._lacks(reached, with_optional=True)

    def _lacks(self, reached: Sequence[str], *, with_optional: bool) -> bool:
        """Whether the files import a module that neither the bundle nor a bare sandbox has."""
        paths = self._import_paths()
        return any(
            (top := name.partition(".")[0])
            and top not in _IN_EVERY_SANDBOX
            and not find_module(name, paths.__contains__)
            for path in reached
            for name in required_imports(self._files[path], with_optional=with_optional)
        )

    def _import_paths(self) -> set[str]:
        return {*self._files, *(import_path(path, self._roots) for path in self._files)}

    def _is_own(self, package: str) -> bool:
        has_code = find_module(package.replace("-", "_"), self._import_paths().__contains__)
        return bool(has_code) and any(each.name == package for each in self._known)

    def _is_sample(self, path: str) -> bool:
        return bool(_SAMPLES.match(path)) and f"{path.partition('/')[0]}/__init__.py" not in self._files


def _may_use_unimported(code: bytes, packages: Iterable[str]) -> bool:
    """Code can also run a package's program, read its files, or import it by a name that it computes."""
    words = {canonical(word.decode()) for word in set(re.findall(rb"\w[\w-]*", code))}
    words |= {"tzdata"} if "zoneinfo" in words else set()
    return bool(_MAY_USE_ANY_PACKAGE.search(code)) or not words.isdisjoint(map(name_in, packages))


def _is_imported_as_src(sources: dict[str, bytes]) -> bool:
    """Some projects treat `src` as their package."""
    return any(
        re.search(rb"(?m)^\s*(from|import) src\b", source)
        or (path.startswith("src/") and re.search(rb"(?m)^from \.{%d}" % path.count("/"), source))
        for path, source in sources.items()
    )
