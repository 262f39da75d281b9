"""A project's name, version and import roots. Its build backend is never run, so they are read from files."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.projects.tree import Tree

T = TypeVar("T")

BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
MANIFESTS = (*BUILD_FILES, "requirements.txt")
_VERSION = re.compile(r"""(?im)^\s*(?:__version__ = )?_*version_*(?:: str)? ?[=:] ?["']?(\d[\w.!+-]*)""")
_NAME = re.compile(r"""(?im)(?:^\s*|setup\()name ?[=:] ?["']?([\w.-]+)["']?\s*(?:,|$)""")


def look_up(table: object, keys: str, default: T) -> T:
    """The value at a dotted path of TOML keys, if it has the default's type."""
    for key in keys.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, type(default)) else default


def tables(table: object, keys: str) -> list[dict[str, Any]]:
    return [each for each in look_up(table, keys, list[Any]()) if isinstance(each, dict)]


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement)[0])


class Project:
    def __init__(self, tree: Tree, folder: Path) -> None:
        self.tree, self.folder, self.file = tree, folder, folder / "pyproject.toml"
        self.problem: LoadError | None = None
        """It counts only if the tools turn out to need the project's dependencies."""
        try:
            self.table = tree.read_toml(self.file)
        except LoadError as error:
            self.table, self.problem = {}, error

    def get(self, keys: str, default: T) -> T:
        return look_up(self.table, keys, default)

    def has_any(self, names: tuple[str, ...]) -> bool:
        return any(self.tree.has(self.folder / name) for name in names)

    def place_of(self, *words: str) -> str:
        """The file, with the first line that has these words, or else the first of them."""
        lines = self.tree.read(self.file).decode(errors="replace").split("\n")
        for wanted in (words, words[:1]):
            for number, line in enumerate(lines, 1):
                if all(word in line for word in wanted) and not line.lstrip().startswith("#"):
                    return f"{self.tree.name(self.file)}, line {number}"
        return self.tree.name(self.file)

    @cached_property
    def name(self) -> str:
        """In its canonical spelling, or empty if it has none."""
        name = self.get("project.name", "") or self.get("tool.poetry.name", "")
        name = canonical(name or self._search(_NAME, "PKG-INFO", "setup.cfg", "setup.py"))
        return name if re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,100}[a-z0-9])?", name) else ""

    @cached_property
    def version(self) -> str:
        """One that only a build could work out, as from git's tags, is `0+unknown`."""
        package = self.name.replace("-", "_")
        attribute = self.get("tool.setuptools.dynamic.version.attr", "").rpartition(".")[0].replace(".", "/")
        modules = [f"{attribute}.py", f"{attribute}/__init__.py", f"{package}.py"]
        modules += [f"{package}/{name}.py" for name in ("__init__", "_version", "__about__", "version")]
        files = ["PKG-INFO", self.get("tool.hatch.version.path", ""), "setup.cfg", "setup.py"]
        files += [str(root / module) for root in self.roots for module in modules]
        named = self.tree.read(self.folder / self.get("tool.setuptools.dynamic.version.file", "VERSION"))
        stated = self.get("project.version", "") or self.get("tool.poetry.version", "")
        version = stated or self._search(_VERSION, *files) or named.decode(errors="replace").strip()
        return version if re.fullmatch(r"[\w.!+-]{1,100}", version) else "0+unknown"

    @cached_property
    def roots(self) -> list[Path]:
        """The folders that an editable install could put on the import path."""
        named = (self.tree.locate(self.folder, each) for each in self._named_roots() if isinstance(each, str))
        return list(dict.fromkeys([*filter(None, named), self.folder / "src", self.folder]))

    def members(self) -> list[Path]:
        """The folders of the projects in its uv workspace."""

        def matching(key: str) -> set[Path]:
            patterns = self.get(f"tool.uv.workspace.{key}", list[Any]())
            files = (
                file for each in patterns for file in self.tree.glob(self.folder, f"{each}/pyproject.toml")
            )
            return {file.parent for file in files}

        return sorted(matching("members") - matching("exclude"))

    def dist_info(self) -> dict[str, bytes]:
        """The files from which `importlib.metadata` knows it."""
        folder = f"{self.name.replace('-', '_')}-{self.version.replace('-', '_')}.dist-info"
        groups = self.get("project.entry-points", dict[str, Any]()) | self.get("tool.poetry.plugins", {})
        groups["console_scripts"] = self.get("project.scripts", {})
        entry_points = "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in groups.items()
            if isinstance(entries, dict)
        )
        metadata = f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n"
        return {f"{folder}/METADATA": metadata.encode(), f"{folder}/entry_points.txt": entry_points.encode()}

    def _named_roots(self) -> Iterator[object]:
        yield self.get("tool.setuptools.package-dir", dict[str, Any]()).get("")
        yield from self.get("tool.setuptools.packages.find.where", [])
        yield from (each.get("from") for each in tables(self.table, "tool.poetry.packages"))
        for build in ("tool.hatch.build", "tool.hatch.build.targets.wheel"):
            yield from (f"{package}/.." for package in self.get(f"{build}.packages", list[Any]()))
            yield from self.get(f"{build}.sources", [])
        for key in ("pdm.build.package-dir", "uv.build-backend.module-root", "maturin.python-source"):
            yield self.get(f"tool.{key}", "")

    def _search(self, pattern: re.Pattern[str], *files: str) -> str:
        texts = (self.tree.read(self.folder / file)[:100_000].decode(errors="replace") for file in files)
        return next((found[1] for text in texts if (found := pattern.search(text))), "")
