"""Keeps what the kernel has imported in step with what is on disk.

A module of the user's own is imported again when it changes. An installed package cannot be, as it may have
native code, so another version of one calls for a new interpreter.
"""

import hashlib
import importlib
import os
import re
import shlex
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .tracebacks import print_error, tell

# The runner and the kernel import these before the user's packages are on the path.
_OWN_PACKAGES = {"IPython", "cloudpickle", "pydantic", "pydantic_core", "traitlets", "typing_extensions"}
_TOOLSET = str(Path(__file__).parents[1])
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which Linux dates files. It lags the usual clock by up to a tick.
_IMPORT = re.compile(r"\b(?:import|from) +(\w+)")

Stamp = tuple[int, int, int] | None
"""When a file last changed, its size and its inode."""


class Imports:
    """It is also the first finder on `sys.meta_path`, where it sees each import as it happens."""

    def __init__(
        self, namespace: dict[str, Any], workspace: str, after_import: Mapping[str, Callable[[Any], object]]
    ) -> None:
        self._namespace, self._workspace, self._after_import = namespace, workspace, after_import
        self._sources: dict[str, tuple[str, Stamp]] = {}
        """The file of each module of the user's own, as it was when it was imported."""
        self._installed: dict[str, Stamp] = {}
        """The same for the files in the user site."""
        self._site_stamp: Stamp = None
        self._checked_stamp: Stamp = None
        self._path_files: set[tuple[str, Stamp]] = set()
        self._editable: list[str] = []
        """The folders that those files have put on the path, as `pip install -e` does."""
        self._outdated: set[str] = set()
        self._hidden: set[str] = set()
        self._incomplete: set[str] = set()
        self._wants_restart = False
        self._started_ns = time.clock_gettime_ns(_FILE_CLOCK)
        """Older files were there when this process started, so they are no reason to restart it."""
        self._own_folders = (f"{workspace}/", f"{Path.home()}/")
        self._site = sysconfig.get_path("purelib", "posix_user", {"userbase": Path.home() / ".local"})
        self._seen = set(sys.modules)
        sys.path[:] = [workspace, self._site, *(folder for folder in sys.path if folder != _TOOLSET)]
        sys.meta_path.insert(0, self)
        self._notice_installs()
        for name in after_import.keys() & sys.modules.keys():
            after_import[name](sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is None:
            self._notice_installs()
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.origin and spec.loader:
            if name not in sys.modules or target:
                self._watch(name, spec.origin)
            if hook := self._after_import.get(name):
                execute = spec.loader.exec_module
                vars(spec.loader)["exec_module"] = lambda module: (execute(module), hook(module))
        return spec

    def needs_restart(self, cell: str) -> bool:
        """True once for each package in use that an install has replaced, or that the workspace now hides."""
        self._check_packages()
        for name in (
            set(_IMPORT.findall(cell)) - sys.stdlib_module_names - self._sources.keys() - self._hidden
        ):
            stamp = name in sys.modules and _find(self._workspace, name)
            if stamp and stamp[0] >= self._started_ns:
                self._hidden.add(name)
                self._wants_restart = True
        wants_restart, self._wants_restart = self._wants_restart, False
        return wants_restart

    def note_new_modules(self) -> None:
        """After a cell. Some imports go past `find_spec`, such as pytest's."""
        if len(sys.modules) != len(self._seen):
            modules = sys.modules.copy()
            for name in modules.keys() - self._seen - self._sources.keys():
                if (file := _file_of(modules[name])) and file not in self._installed:
                    self._watch(name, file)
            self._seen = set(modules)
        if names := self._check_packages():
            tell(
                f"[{names} had been imported before this install. The next cell gets the new version, "
                "in a restarted kernel. Variables are kept if that version can load them.]"
            )

    def note_losses(self, names: list[str]) -> None:
        """Only the user can know whether it is safe to run a module again, so the next cell says how to."""
        self._incomplete = {name.rpartition(".")[0] for name in names} & self._sources.keys()

    def reload_changed(self) -> None:
        if self._incomplete:
            files = shlex.join(self._sources[name][0] for name in sorted(self._incomplete)[:20])
            tell(f"[Some modules have lost globals. To run them again, make this a cell: !touch {files}]")
            self._incomplete = set()
        changed = {name for name, (file, stamp) in self._sources.items() if _stamp(file) != stamp}
        if not changed:
            return
        stale = self._with_dependents(changed)
        old = {name: sys.modules.pop(name) for name in list(sys.modules) if name in stale}
        for name in stale:
            del self._sources[name]
            parent, _, child = name.rpartition(".")
            with suppress(KeyError, AttributeError):
                delattr(sys.modules[parent], child)
        self._seen -= stale
        importlib.invalidate_caches()
        self._rebind(old)

    def own_modules(self) -> dict[str, tuple[str, str]]:
        """The file of each, and its digest if it has not changed. Stamps mean nothing in another sandbox."""
        installed = {  # By `pip install --target`.
            str(record.parents[1] / line.partition(",")[0])
            for folder in {Path(each).absolute() for each in sys.path if self._sources}
            if f"{folder}/".startswith(self._own_folders) and folder.name != "site-packages"
            for record in folder.glob("*.dist-info/RECORD")
            for line in record.read_text(errors="replace").splitlines()
        }
        return {
            name: (file, _digest(file) if _stamp(file) == stamp else "")
            for name, (file, stamp) in self._sources.copy().items()
            if _file_of(sys.modules.get(name))
            and sys.modules[name].__name__ == name
            and file not in installed
        }

    @contextmanager
    def recreating(self, modules: dict[str, tuple[str, str]]) -> Iterator[None]:
        """Make those modules empty, for a restore to fill. The next cell reloads any that has changed."""
        for name, (file, digest) in modules.items():
            if spec := spec_from_file_location(name, file):
                sys.modules[name] = module_from_spec(spec)
                self._sources[name] = (
                    file,
                    _stamp(file) if digest and digest == _digest(file) else (0, 0, 0),
                )
        yield
        for name in modules:
            parent, _, child = name.rpartition(".")
            if parent and parent not in modules:  # A folder with no `__init__.py`.
                with suppress(ImportError):
                    setattr(importlib.import_module(parent), child, sys.modules[name])

    def _rebind(self, old: dict[str, ModuleType]) -> None:
        """Point the variables that hold old modules, or their functions and classes, at the new ones."""
        origins: dict[int, tuple[str, str | None]] = {
            id(module): (name, None) for name, module in old.items()
        }
        for name, module in old.items():
            for attribute, value in vars(module).items():
                if callable(value) and getattr(value, "__module__", None) == name:
                    origins[id(value)] = (name, attribute)
        variables = self._namespace.copy()
        packages = tuple(f"{each.__name__}." for each in variables.values() if type(each) is ModuleType)
        bound = {key: origins[id(value)] for key, value in variables.items() if id(value) in origins}
        wanted = {name for name, _ in bound.values()} | {name for name in old if name.startswith(packages)}
        for name in filter(wanted.__contains__, old):
            try:
                importlib.import_module(name)
                tell(f"[{name} was imported again, as its code changed. Existing objects keep the old code.]")
            except (Exception, SystemExit) as error:
                print_error(error)
                tell(f"[{name} has changed and no longer loads. Fix it, and import it again.]")
        for key, (name, attribute_name) in bound.items():
            try:
                module = sys.modules[name]
                self._namespace[key] = getattr(module, attribute_name) if attribute_name else module
            except (KeyError, AttributeError):
                del self._namespace[key]

    def _with_dependents(self, stale: set[str]) -> set[str]:
        """Add their submodules, and the modules whose source mentions one of them."""
        while True:
            words = re.compile(rf"\b({'|'.join(re.escape(name.rpartition('.')[2]) for name in stale)})\b")
            more = set()
            for name in self._sources.keys() - stale:
                with suppress(OSError):
                    source = Path(self._sources[name][0]).read_text(errors="replace")
                    if name.rpartition(".")[0] in stale or words.search(source):
                        more.add(name)
            if not more:
                return stale
            stale = stale | more

    def _watch(self, name: str, file: str) -> None:
        if file.startswith(self._site):
            self._installed[file] = _stamp(file)
        elif file.startswith(self._own_folders) and file.endswith(".py") and "/site-packages/" not in file:
            self._sources[name] = (file, _stamp(file))

    def _notice_installs(self) -> None:
        if (stamp := _stamp(self._site)) != self._site_stamp:
            self._site_stamp = stamp
            importlib.invalidate_caches()
            path_files = {(file.name, _stamp(str(file))) for file in Path(self._site).glob("*.pth")}
            new, self._path_files = path_files - self._path_files, path_files
            before = sys.path.copy()
            for name, _ in sorted(new):
                site.addpackage(self._site, name, None)
            if added := [folder for folder in sys.path if folder not in before]:
                self._editable += added
                place = before.index(self._site) + 1 if self._site in before else 0
                sys.path[:] = before[:place] + added + before[place:]  # Ahead of the image's packages.

    def _check_packages(self) -> str:
        """Returns the names of the packages that have just been found to need a restart."""
        self._notice_installs()
        if self._site_stamp == self._checked_stamp or not self._site_stamp:
            return ""
        self._checked_stamp = self._site_stamp
        outdated = {
            name.partition(".")[0]
            for name, module in sys.modules.copy().items()
            if self._is_outdated(name, _file_of(module))
        }
        new, self._outdated = outdated - self._outdated, outdated
        fixable = new - _OWN_PACKAGES if self._site_stamp[0] >= self._started_ns else set()
        if kept := ", ".join(sorted(new - fixable)):
            tell(f"[The kernel itself uses {kept}, so only `python` in a shell gets the installed version.]")
        self._wants_restart |= bool(fixable)
        return ", ".join(sorted(fixable))

    def _is_outdated(self, name: str, file: str) -> bool:
        if file.startswith(self._site):
            return file in self._installed and self._installed[file] != _stamp(file)
        if not file or name in self._sources or name.partition(".")[0] in sys.stdlib_module_names:
            return False
        return any(_find(each, name) and not file.startswith(each) for each in (self._site, *self._editable))


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def _digest(path: str) -> str:
    with suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""


def _find(folder: str, module: str) -> Stamp:
    path = f"{folder}/{module.replace('.', '/')}"
    return _stamp(f"{path}/__init__.py") or _stamp(f"{path}.py")


def _file_of(module: object) -> str:
    """Without `getattr`, which would make a lazy module import itself."""
    is_module = issubclass(type(module), ModuleType)
    return str((is_module and object.__getattribute__(module, "__dict__").get("__file__")) or "")
