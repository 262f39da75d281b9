"""What happens around each cell, save and restore."""

import asyncio
import builtins
import gc
import io
import os
import resource
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

from toolcell import ToolFailure
from toolcell_runner.template.channel import RequestError

from ..limits import MEMORY_BYTES
from ..session.exports import with_exports
from . import figures, interrupts, saves, settings
from .chunks import Chunks
from .imports import Imports
from .shell import Shell
from .tracebacks import WarningFormatter, tell

# The concrete base of all files. Checking each variable against the abstract `io.IOBase` is far slower.
_FILES: Any = (io.FileIO.__mro__[-2], tempfile._TemporaryFileWrapper)
# These packages start their threads again when they need them, so such a thread is no loss to report.
_PACKAGES_WITH_THREADS = ("toolcell_runner", "IPython", "tqdm", "joblib", "multiprocessing")


class Kernel:
    """It takes over the process: `__main__`, the builtins, the import system and the environment."""

    def __init__(self, shell: Shell, given: dict[str, Any]) -> None:
        """`given` has names that every cell can use. One counts as a variable only once a cell assigns it."""
        self._shell, self._namespace, self._given = shell, shell.user_ns, given
        self._cwd = str(Path.cwd())
        self._chunks = Chunks()
        self._reported_keys = set(self._namespace)
        self._hidden_names = {*self._namespace, "_exit_code", "__annotations__", "__warningregistry__"}
        self._unflushed: WeakSet[Any] = WeakSet()
        self._load_errors: dict[str, str] = {}
        warnings.formatwarning = self._warnings = WarningFormatter()
        sys.modules["__main__"], sys.argv = shell.user_module, [""]
        # As a builtin, because libraries such as dotenv take `__main__.__file__` to mean that a script runs.
        vars(builtins).update(__file__=f"{self._cwd}/cell.py")
        vars(builtins).update(given)  # So that `del` of a variable uncovers one at once.
        shell.install()
        self._imports = Imports(self._namespace, self._cwd, settings.AFTER_IMPORT)
        settings.prepare_environment()

    @contextmanager
    def serving(self) -> Iterator[Self]:
        """Wraps each call. It returns to the cells' working directory, which the runner has reset."""
        interrupts.listen()
        for name, value in self._given.items():
            self._namespace.setdefault(name, value)
        try:
            os.chdir(self._cwd)
        except OSError:
            tell(f"{self._cwd} is gone, so the working directory is {Path.cwd()} again.")
        try:
            yield self
        finally:
            interrupts.listen()
            with suppress(OSError):
                self._cwd = os.getcwd()  # noqa: PTH109

    def run_cell(self, code: str) -> dict[str, Any]:
        if self._imports.needs_restart(code):
            return {"exit_code": 0, "restart": True}
        shell, pid = self._shell, os.getpid()
        shell.exit_code = 0
        self._warnings.seen.clear()
        if self._load_errors:
            _explain_losses(self._load_errors)
            self._load_errors = {}
        covered = self._covered_names()
        ran_out = self._attempt(self._execute, code)
        if os.getpid() != pid:  # The cell forked, and this is the copy.
            os._exit(shell.exit_code)
        ran_out |= self._attempt(self._finish)
        self._imports.note_new_modules()
        for name in sorted(self._covered_names() - covered):
            tell(f"[Your variable `{name}` hides the function of that name. `del {name}` brings it back.]")

        result: dict[str, Any] = {"exit_code": shell.exit_code}
        if self._namespace.keys() != self._reported_keys:
            # The worker does not read the answer of a cell that it has interrupted.
            self._reported_keys = set() if interrupts.has_come() else set(self._namespace)
            result["variables"] = sorted(self._variables())
        if images := shell.display_pub.take_images():
            result["images"] = images
        return result | {"out_of_memory": True} if ran_out else result

    def save(self) -> dict[str, list[str]]:
        _touch_mapped_files()
        state = self._shell.cells, self._shell.compile.flags  # The flags are those of `__future__` imports.
        try:
            unsaved = interrupts.at_checks(saves.save, self._chunks, self._imports, self._variables(), state)
        except (KeyboardInterrupt, RequestError) as error:
            raise ToolFailure("interrupted", f"The save was stopped. {error}".strip()) from None
        return {"unsaved": unsaved, "threads": self._threads(), "variables": sorted(self._variables())}

    def restore(self) -> dict[str, list[str]]:
        try:
            self._load_errors, state = saves.restore(self._chunks, self._imports, self._namespace)
        except RequestError as error:
            raise ToolFailure("unreadable", f"The save could not be read. {error}") from None
        cells, self._shell.compile.flags = state or ([], 0)
        for source in cells:
            self._shell.add_cell(source)
        self._imports.note_new_modules()
        self._reported_keys = set()
        return {"lost": sorted(self._load_errors)}

    def _covered_names(self) -> set[str]:
        """The tools' functions whose names a variable has taken."""
        functions = {name: value for name, value in self._given.items() if not isinstance(value, type)}
        return {name for name, value in functions.items() if self._namespace.get(name, value) is not value}

    def _variables(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._namespace.copy().items()
            if isinstance(name, str)
            and name not in self._hidden_names
            and self._given.get(name, self) is not value
        }

    def _attempt(self, step: Callable[..., None], *arguments: str) -> bool:
        """Report how a step fails. Returns whether it ran out of memory."""
        try:
            interrupts.at_once(step, *arguments)
            return False
        except SystemExit as request:
            if isinstance(request.code, int | None):
                self._shell.exit_code = (request.code or 0) % 256
            else:
                self._shell.exit_code = 1
                tell(request.code)
            return False
        except BaseException as error:
            self._shell.showtraceback()
            if isinstance(error, ModuleNotFoundError) and (venv := with_exports({}).get("VIRTUAL_ENV")):
                tell(
                    f"[Cells do not use the shell's virtual environment {venv}. "
                    "Install the package for them with %pip install, or run this code in the shell.]"
                )
            ran_out = isinstance(error, MemoryError)
        if ran_out:
            gc.collect()  # What the cell had built may be in a cycle with its exception.
        return ran_out

    def _execute(self, code: str) -> None:
        interrupts.check()
        self._imports.reload_changed()
        most_bytes = resource.getrlimit(resource.RLIMIT_DATA)[1]
        try:
            with suppress(OSError, ValueError):  # The cell has used up the descriptors, or set a lower limit.
                resource.setrlimit(resource.RLIMIT_DATA, (_data_limit_bytes(), most_bytes))
            self._shell.run_cell(code)
        finally:
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))

    def _finish(self) -> None:
        """Flush open files, since the workspace is committed next, and show the figures."""
        for descriptor, name in enumerate(("stdout", "stderr"), 1):
            if getattr(getattr(sys, name), "closed", False):
                setattr(sys, name, open(descriptor, "w", 1, "utf-8", closefd=False))  # noqa: SIM115
        for value in [sys.stdout, sys.stderr, *self._namespace.values()]:
            if issubclass(type(value), _FILES):
                self._flush(value)
        figures.show()

    def _flush(self, file: Any) -> None:
        with suppress(ValueError, OSError):  # It is closed, or stderr itself fails.
            try:
                if file.writable():
                    file.flush()
            except OSError as error:
                if file not in self._unflushed:
                    self._unflushed.add(file)
                    name = next((name for name, each in self._namespace.items() if each is file), file)
                    tell(f"[What was written to `{name}` could not be flushed: {error}]")

    def _threads(self) -> list[str]:
        names = [
            thread.name
            for thread in threading.enumerate()
            if thread is not threading.main_thread()
            and not thread.name.startswith(("Dummy-", "asyncio_"))
            and _package_of(getattr(thread, "_target", None) or thread) not in _PACKAGES_WITH_THREADS
        ]
        tasks = asyncio.all_tasks(self._shell.loop) if self._shell.loop else ()
        return names + sorted(task.get_name() for task in tasks)


def _explain_losses(errors: dict[str, str]) -> None:
    for error in list(dict.fromkeys(errors.values()))[:5]:
        names = sorted(name for name in errors if errors[name] == error)
        tell(f"[Could not load {', '.join(names[:20])}{' and others' * (len(names) > 20)}: {error}]")


def _package_of(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _data_limit_bytes() -> int:
    """Makes a huge allocation a MemoryError at once. It is loose, since much is mapped and never touched."""
    with open("/proc/self/statm", "rb", buffering=0) as file:  # noqa: PTH123
        pages = file.read(200).split()
    return (int(pages[5]) - int(pages[1])) * resource.getpagesize() + 2 * MEMORY_BYTES


def _touch_mapped_files() -> None:
    """A write through a memory map raises no event, so the file sync would miss it."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        _, mode, *_, path = line.split(maxsplit=5)
        if mode == b"rw-s" and path.startswith((b"/workspace/", b"/tmp/")):
            with suppress(OSError):
                os.utime(path)
