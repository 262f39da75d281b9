"""Does what `python script.py` does, from start to exit, and prints the script's last expression.

A new interpreter starts with this file. It imports only what Python has built in, so that the workspace can
have its own version of any other module.
"""

import _ast
import atexit
import gc
import os
import sys

RELAY_ADDRESS = "\0toolcell-calls"
"""The abstract socket at which the tool's own process takes a script's calls of other tools."""

_Module = type(sys)


def run_and_exit(path: str, workspace: str) -> None:
    status = 1
    try:
        main = sys.modules["__main__"] = _Module("__main__")
        main.__file__ = path
        vars(main).update(_tool_functions())
        sys.argv, sys.dont_write_bytecode = [path], True
        sys.path[:] = [workspace, *(each for each in sys.path if each != __file__.rpartition("/")[0])]
        gc.freeze()  # So that the last collection skips the preloaded packages.
        preloaded = set(sys.modules)
        status = _execute(path, vars(main))
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        if threading:  # Daemon threads still run, and will miss the globals that are dropped next.
            vars(threading)["excepthook"] = lambda _: None
        imported = [module for name, module in sys.modules.copy().items() if name not in preloaded]
        _finalize([main, *(module for module in imported if _is_from(workspace, module))])
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _tool_functions() -> dict[str, object]:
    """Empty unless the toolset has `calls`. A new interpreter cannot import its files, so they are run."""
    folder = __file__.rpartition("/")[0]
    if not os.path.exists(f"{folder}/calls.py"):  # noqa: PTH110
        return {}
    calls = _Module("calls")
    for name in ("choices", "calls"):
        with open(f"{folder}/{name}.py", "rb") as file:  # noqa: PTH123
            exec(compile(file.read(), file.name, "exec"), vars(calls))
    return calls.define(calls.FUNCTIONS, calls.CLASSES, _send)  # type: ignore[no-any-return]


def _send(request: bytes) -> bytes:
    import socket

    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
        connection.connect(RELAY_ADDRESS)
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        if reply := incoming.read():
            return reply
    raise ConnectionError("The worker gave no result.")


def _execute(path: str, variables: dict[str, object]) -> int:
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            statements = compile(file.read(), path, "exec", _ast.PyCF_ONLY_AST).body  # type: ignore[attr-defined]
        last = [statements.pop()] if statements and isinstance(statements[-1], _ast.Expr) else []
        exec(compile(_ast.Module(statements, []), path, "exec"), variables)
        if last:
            exec(compile(_ast.Interactive(last), path, "single"), variables)
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # Without this function's own.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _is_from(folder: str, module: object) -> bool:
    return type(module) is _Module and str(vars(module).get("__file__")).startswith(f"{folder}/")


def _finalize(modules: list[object]) -> None:
    """Drop the modules' globals, which closes the files that they left open."""
    for module in modules:
        while vars(module):
            vars(module).popitem()  # Newest first, so that a `__del__` still finds what it uses.
    gc.collect()


if __name__ == "__main__":
    run_and_exit(*sys.argv[1:])
