"""Executes a toolset's files to find its tools. Only a sandbox may call this.

The template calls `warm_up` once, which runs none of the toolset's code. Each child
then calls `load_tools`, which reads no file and compiles nothing.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    SourceFileLoader,
)
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_TOOLS
from toolcell_proto.permissions import Permissions
from toolcell_proto.wire.project import ADVICE, IMPORT_ROOTS, INSTALLED, import_path
from toolcell_runner.authoring.arguments import COMMON_HINTS, common_schema
from toolcell_runner.authoring.context import ToolContext
from toolcell_runner.authoring.results import clean_text
from toolcell_runner.authoring.stand_in import HostOnlyError
from toolcell_runner.authoring.tools import Tool, collect_tools
from toolcell_runner.authoring.tracebacks import describe_exception

_PACKAGE = "toolset"  # The name of a folder that has an __init__.py, so that relative imports work.
_compiled: dict[str, CodeType] = {}


Executor = Callable[[ModuleType, bytes, CodeType], None]
"""Runs a module's code in a way of its own. It also gets the source."""
_executor: Executor | None = None

PATH_ADVICE = (
    "At module level, a relative path leads into the toolset's own folder, which is read-only. "
    "Use the workspace's files inside the tool, with Permissions(filesystem=True)."
)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if _executor:
            _executor(module, self.get_data(self.path), self.get_code(self.name))
        else:
            exec(self.get_code(self.name), vars(module))

    def get_code(self, fullname: str) -> CodeType:
        return _compiled.get(self.path) or self.source_to_code(self.get_data(self.path), self.path)


@cache
def project_roots(root: str) -> tuple[str, ...] | None:
    """The folders under `root` that belong on the import path too. None if the files are in no project."""
    file = Path(root, IMPORT_ROOTS)
    return tuple(file.read_text("utf-8").splitlines()) if file.exists() else None


def import_folders(root: str) -> list[str]:
    roots = project_roots(root)
    return [root] if roots is None else [root, *(f"{root}/{each}" for each in (*roots, INSTALLED))]


def warm_up(root: Path, files: Iterable[Path]) -> None:
    """Do once, before forking, what every child would otherwise do. That includes compiling `files`."""

    def common(a: int, b: str = "") -> dict[str, int]:
        return {b: a}

    def general(a: Annotated[int, Field(ge=0)], b: Literal["b"] = "b") -> None: ...

    for hint in COMMON_HINTS:
        common_schema(hint)
    Permissions(network=["example.com"], secrets=["NAME"])
    for function in (common, general):
        for arguments in ('{"a": 1}', "{}"):
            Tool(function, {}).invoke(arguments, ToolContext(workspace=root))
    project_roots(str(root))
    for path in files:
        with suppress(SyntaxError, ValueError, OSError, RecursionError):  # Reported if the file is used.
            _precompile(path)


def _precompile(path: Path) -> None:
    folder, source = str(path.parent), path.read_bytes()
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_Loader, [".py"])
    sys.path_importer_cache[folder] = FileFinder(folder, *loaders)
    _compiled[str(path)] = compile(source, str(path), "exec", dont_inherit=True)
    if b"async def" in source:
        importlib.import_module("asyncio")
    if b"json_schema" in source:
        importlib.import_module("toolcell_runner.authoring.json_schema")


def load_tools(root: Path, modules: Sequence[str], executor: Executor | None = None) -> dict[str, Tool]:
    """Execute `modules`, which are paths under `root`. Raises LoadError with one clear message."""
    global _executor
    _executor = executor
    with collect_tools() as declared:
        try:
            _execute_all(str(root), modules)
        except BaseException as error:
            raise LoadError(clean_text(_explain(error, root))) from None
        finally:
            _executor = None
    if not declared:
        raise LoadError(
            f"There are no tools in {', '.join(modules) or 'the toolset'}. "
            "Put @tool above a function, after `from toolcell import tool`."
        )
    if len(declared) > MAX_TOOLS:
        raise LoadError(f"The toolset has {len(declared)} tools, and the most is {MAX_TOOLS}. Split it up.")
    tools: dict[str, Tool] = {}
    for each in declared:
        each.root = root
        if (first := tools.setdefault(each.name, each)) is not each:
            raise LoadError(
                f"Two tools are named {each.name}: at {_place(first, root)} and {_place(each, root)}. "
                "Rename one, or give it @tool(name=...)."
            )
    return tools


def forget_modules(root: Path) -> None:
    """After a load that failed, let the next one execute every file again."""
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which would make a lazy module import itself.
        if issubclass(type(module), ModuleType):
            path = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and path.startswith(f"{root}/"):
                del sys.modules[name]


def _execute_all(root: str, modules: Sequence[str]) -> None:
    paths = [import_path(module, project_roots(root) or ()) for module in modules]
    names = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in paths]
    if root not in sys.path:
        # First, as for a script, unless a file such as `email.py` would hide the standard library's.
        hides = not sys.stdlib_module_names.isdisjoint(names)
        place = len(sys.path) if hides else 0
        sys.path[place:place] = import_folders(root)
    initialiser = f"{root}/__init__.py"
    is_package = initialiser in _compiled if _compiled else Path(initialiser).exists()
    if is_package:
        _execute(_PACKAGE, initialiser)
    for name, path, module in zip(names, paths, modules, strict=True):
        if module != "__init__.py":
            _execute(f"{_PACKAGE}.{name}" if is_package and path == module else name, f"{root}/{module}")


def _execute(name: str, path: str) -> None:
    """Import a file under the name that its siblings, pickle and pydantic will look for."""
    package, _, attribute = name.rpartition(".")
    if package:
        with suppress(ModuleNotFoundError):  # A file such as `tools.v2.py` is in no package.
            importlib.import_module(package)
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return  # A sibling has imported it.
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"{_PACKAGE}_{name}"
    loader = _Loader(name, path)
    spec = ModuleSpec(name, loader, origin=path)
    spec.has_location, spec.cached = True, ""  # No bytecode is on disk, and naming its place is slow.
    if path.endswith("/__init__.py"):
        spec.submodule_search_locations = [path.removesuffix("/__init__.py")]
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    if parent := sys.modules.get(package):
        vars(parent).setdefault(attribute, module)


def _explain(error: BaseException, root: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.filename.startswith(f"{root}/"):
        place = f"{error.filename.removeprefix(f'{root}/')}, line {error.lineno}"
        return f"There is a syntax error in {place}: {error.msg}\n    {(error.text or '').strip()[:200]}"
    if isinstance(error, ModuleNotFoundError) and error.name:
        advice = f"The sandbox has no module {error.name}. {_advise_on_module(error.name, root)}"
    elif isinstance(error, HostOnlyError | SystemExit | EOFError):
        advice = (
            "The file runs its program when it is imported, and a sandbox imports it to find the tools. "
            'Put the program under `if __name__ == "__main__":`.'
        )
    elif (isinstance(error, OSError) and error.filename) or "unable to open database" in repr(error):
        advice = f"The toolset could not use a file while it was imported. {PATH_ADVICE}"
    else:
        advice = "The toolset raised an exception while it was imported."
        if _may_lack_setting(error):
            advice += (
                " A sandbox has neither your environment nor your .env file. Pass a setting with env= or "
                "--env NAME=VALUE, and declare a secret as one."
            )
    return f"{advice}\n{describe_exception(error, root)}"


def _may_lack_setting(error: BaseException) -> bool:
    if isinstance(error, ValidationError):  # As pydantic-settings raises.
        return any(each["type"] == "missing" for each in error.errors())
    return isinstance(error, KeyError) and str(error).isupper()


def _advise_on_module(module: str, root: Path) -> str:
    """It never proposes the module's name as a package, which could be the author's own, or a stranger's."""
    top = module.partition(".")[0]
    own = next((path for end in (".py", "/*.py") for path in sorted(root.rglob(f"{top}{end}"))), None)
    if own and str(own.parent if own.stem == top else own.parent.parent) in import_folders(str(root)):
        return f"{top} is your own package, and lacks that file. If a build makes it, build it in place."
    if (root / ADVICE).exists():
        advice = (root / ADVICE).read_text("utf-8")
    else:
        advice = (
            "If it is from a package, name that at the top of the file (PEP 723):\n"
            '    # /// script\n    # dependencies = ["PACKAGE"]\n    # ///'
        )
    if own:
        return f"{advice}\nIf you mean your own {own.relative_to(root)}, import it by its whole dotted path."
    return f"{advice}\nIf it is a file of yours, load the folder that holds both files."


def _place(tool: Tool, root: Path) -> str:
    code = getattr(inspect.unwrap(tool.function), "__code__", None)
    if not code:
        return repr(tool.function)
    return f"{code.co_filename.removeprefix(f'{root}/')}:{code.co_firstlineno}"
