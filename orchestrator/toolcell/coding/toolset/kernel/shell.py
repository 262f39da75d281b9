"""IPython's shell, for its syntax, magics and `display`. It has no history and no terminal."""

import ast
import asyncio
import builtins
import contextvars
import inspect
import io
import itertools
import linecache
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import LSString, SList

from ..output import COMMAND_VARIABLE, SHELL_ARGV, exit_code_of
from ..session.process import signal_session
from .display import Formatter, Publisher
from .tracebacks import print_error, tell

# These need IPython's history, or a prompt to fill in.
_UNSUPPORTED_MAGICS = {
    ("load", "loadpy", "pycat"): "use `%run FILE` to run a file, or `!cat FILE` to read it",
    ("edit", "ed", "logstart", "notebook", "save"): "start a cell with `%%writefile FILE` to write a file",
    ("macro", "recall", "rep", "rerun"): "send the code again, which `%history` shows",
    ("xdel",): "use `del NAME`",
}
_BARE_PIP = re.compile(
    r"^([ \t]*)(?:python3? -m )?pip3? +((?:install|uninstall|list|show|freeze)\b(?:.*\\\n)*.*)", re.MULTILINE
)


class Shell(InteractiveShell):  # type: ignore[misc]
    user_ns: dict[str, Any]
    display_pub: Publisher

    def __init__(self) -> None:
        self.cells: list[str] = []
        self.exit_code = 0
        self.loop: asyncio.AbstractEventLoop | None = None
        super().__init__(colors="nocolor", display_page=True, display_pub_class=Publisher)
        del self.user_ns["_"]
        self.compile.flags = 0  # By default, it calls an unclosed bracket "incomplete input".
        self.db: dict[str, Any] = {}
        self.display_formatter = Formatter(parent=self)
        self.register_magic_function(self._pip, "line", "pip")
        self.register_magic_function(self._bash, "cell", "bash")
        self.register_magic_function(self._bash, "cell", "sh")
        self.register_magic_function(lambda line: print(*self.cells[:-1], sep="\n"), "line", "history")
        self.register_magic_function(lambda line: None, "line", "matplotlib")  # Figures are always inline.
        for names, remedy in _UNSUPPORTED_MAGICS.items():
            for name in names:
                self.register_magic_function(_refusal(name, remedy), "line", name)

    def _skip(self, *_: object) -> None:
        """These would write to the home folder, start a thread, or change the process at import."""

    init_ipython_dir = init_profile_dir = init_virtualenv = init_sys_modules = init_history = _skip
    init_completer = enable_gui = _skip

    def init_user_ns(self) -> None:
        self.user_ns_hidden["_dh"] = self.user_ns["_dh"] = []  # `%cd` keeps its history there.

    def install(self) -> None:
        # The usual `exit` closes stdin first.
        vars(builtins).update(get_ipython=self.get_ipython, exit=sys.exit, quit=sys.exit)
        self.user_ns["_dh"].append(os.getcwd())  # noqa: PTH109
        find_file = inspect.getfile

        def find_file_or_cell(object: Any) -> str:
            """`inspect` looks for a class in its module's file, and each cell is a file of its own."""
            if isinstance(object, type) and object.__module__ == "__main__":
                for number, source in reversed(list(enumerate(self.cells, 1))):
                    if re.search(rf"^\s*class {re.escape(object.__name__)}\b", source, re.MULTILINE):
                        return f"<cell {number}>"
            if isinstance(object, type) and object.__module__ == "builtins":  # Its `__file__` is for cells.
                raise TypeError(f"{object!r} is a built-in class")
            return find_file(object)

        inspect.getfile = find_file_or_cell

    def add_cell(self, source: str) -> str:
        """Keep the source for tracebacks and `inspect`, and return its file name."""
        self.cells.append(source)
        name = f"<cell {len(self.cells)}>"
        linecache.cache[name] = (len(source), None, io.StringIO(f"{source}\n", None).readlines(), name)
        return name

    def run_cell(self, raw_cell: str, **_: object) -> SimpleNamespace:
        """Raises what the cell raises. IPython's own method takes many times as long for a short cell."""
        parts = self._compile_cell(raw_cell.removeprefix("\ufeff"))
        awaits = any(code.co_flags & inspect.CO_COROUTINE for code, _ in parts)
        value = None
        for code, starts_loop in parts:
            if code.co_flags & inspect.CO_COROUTINE:
                value = self._wait_for(eval(code, self.user_ns))
            elif awaits and not starts_loop:  # It may create a task.
                value = self._wait_for(_evaluate(code, self.user_ns))
            else:
                value = eval(code, self.user_ns)
        if value is not None:
            self.display_pub.publish(self.display_formatter.format(value)[0])
        return SimpleNamespace(success=True, result=value)

    def _compile_cell(self, source: str) -> list[tuple[CodeType, bool]]:
        """The last expression is compiled apart, as is a call of `asyncio.run`, which fails in a loop."""
        name = f"<cell {len(self.cells) + 1}>"
        tree = None
        try:
            with suppress(SyntaxError):  # Most cells are plain Python, and need no translation.
                tree = self.compile.ast_parse(source, name)
            source = source if tree else _translate_bare_pip(self.transform_cell(source))
        finally:
            self.add_cell(source)
        body = (tree or self.compile.ast_parse(source, name)).body

        def starts_loop(node: ast.AST) -> bool:
            return "asyncio.run(" in source and "asyncio.run(" in ast.unparse(node)

        last = body.pop().value if body and _is_shown(body[-1], linecache.getlines(name)) else None
        with self.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            parts = [
                (self.compile(ast.Module(list(statements), []), name, "exec"), is_apart)
                for is_apart, statements in itertools.groupby(body, starts_loop)
            ]
            if last:
                parts.append((self.compile(ast.Expression(last), name, "eval"), starts_loop(last)))
        return parts

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if not self.loop or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        context = contextvars.copy_context()
        task = self.loop.create_task(coroutine, context=context)
        try:
            return self.loop.run_until_complete(task)
        except BaseException as error:
            if not task.done():
                task.cancel()
                try:
                    self.loop.run_until_complete(task)
                except asyncio.CancelledError as cancellation:  # It knows the line at which the cell waited.
                    raise error.with_traceback(cancellation.__traceback__) from None
            raise
        finally:
            del task  # Or it would hold its exception, and so this frame, in a cycle.
            for variable, value in context.items():  # Such as decimal's precision.
                variable.set(value)

    def showtraceback(self, *_: object, **__: object) -> None:
        """Magics and formatters call this too, for errors that they catch."""
        if error := sys.exception():
            self.exit_code = 1
            print_error(error)

    showsyntaxerror = showtraceback

    def system(self, cmd: str) -> None:
        self._run(self.var_expand(cmd, depth=1))

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        output = self._run(self.var_expand(cmd, depth=depth + 1), subprocess.PIPE)
        return SList(output.splitlines()) if split else LSString(output)

    def _pip(self, line: str) -> None:
        """With no shell, which would take `pandas>=2` for a redirection."""
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";")
        lexer.whitespace_split = True
        if ";" in (words := list(lexer)):  # The words of the next statement would be installed as packages.
            raise UsageError("`pip` needs a line of its own. Move what follows the `;` to the next line.")
        if words[:1] == ["uninstall"]:
            words.append("--yes")  # Nobody is there to confirm.
        self._run([sys.executable, "-m", "pip", *words])

    def _bash(self, line: str, cell: str) -> None:
        if line.strip():
            self.run_cell_magic("script", f"bash {line}", cell)
        else:
            self._run(cell)

    def _run(self, command: str | list[str], stdout: int | None = None) -> str:
        """A command that fails does not stop the cell, but gives it its exit code."""
        sys.stdout.flush()
        argv, env = (
            (SHELL_ARGV, os.environ | {COMMAND_VARIABLE: command})
            if isinstance(command, str)
            else (command, None)
        )
        with subprocess.Popen(
            argv, env=env, stdout=stdout, start_new_session=True, errors="replace"
        ) as process:
            try:
                output = process.communicate()[0]
            except BaseException:
                signal_session(process.pid, signal.SIGKILL)
                process.wait()
                raise
        status = exit_code_of(process.returncode)
        self.user_ns["_exit_code"] = status
        if status:
            self.exit_code = status
            tell(f"[The command exited with status {status}.]")
        return output


def _refusal(magic: str, remedy: str) -> Callable[[str], None]:
    def refuse(line: str) -> None:
        raise UsageError(f"`%{magic}` does not work here, so {remedy}.")

    return refuse


def _translate_bare_pip(source: str) -> str:
    """IPython takes `pip install` for `%pip install` only in a cell of one line.

    A line is changed only if Python rejects it, so one in a string stays as it is.
    """
    while commands := {source.count("\n", 0, each.start()) + 1: each for each in _BARE_PIP.finditer(source)}:
        if not (command := commands.get(_line_of_syntax_error(source))):
            break
        indent, arguments = command[1], command[2].replace("\\\n", "")
        call = f"{indent}get_ipython().run_line_magic('pip', {arguments!r})"
        source = source[: command.start()] + call + source[command.end() :]
    return source


def _line_of_syntax_error(source: str) -> int:
    try:
        ast.parse(source)
    except SyntaxError as error:
        return error.lineno or 0
    return 0


async def _evaluate(code: CodeType, namespace: dict[str, Any]) -> Any:
    return eval(code, namespace)


def _is_shown(statement: Any, lines: list[str]) -> bool:
    """Whether it is an expression with no semicolon after it."""
    rest = lines[statement.end_lineno - 1].encode()[statement.end_col_offset :]
    return isinstance(statement, ast.Expr) and not rest.lstrip().startswith(b";")
