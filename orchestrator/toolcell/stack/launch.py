"""Starts a role. This is the only code that knows both the orchestrator and the workers.

Nearly all of a role's start is imports, so they are made in the functions below, and not at the top.
"""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from toolcell.stack.processes import READY, tell_parent
from toolcell_proto.errors import ToolcellError

if TYPE_CHECKING:
    from toolcell_proto.tools import ToolsetSource
    from toolcell_runtime.role import RoleOptions
    from toolcell_runtime.settings import Settings
    from toolcell_workers.engine.engine import Engine

_READY_SECONDS = 10  # How long a role that is told to stop may take to finish starting.
_EXIT_SECONDS = 20  # How long an embedded role may take to end, once it has drained and saved its sessions.
# Imports make many objects and little garbage, so the collector is held back until the role is ready.
_STARTING_GC_THRESHOLD = 1_000_000
_USUAL_GC_THRESHOLDS = gc.get_threshold()


def run_role(name: str, settings: "Settings", options: "RoleOptions") -> NoReturn:
    """Serve until SIGTERM or SIGINT, then exit. With no Redis configured, the role joins the private one."""
    gc.set_threshold(_STARTING_GC_THRESHOLD)
    _serve(name, settings, replace(options, on_ready=_resume_gc))
    os._exit(0)  # Python would wait for Celery's pool threads.


def _serve(name: str, settings: "Settings", options: "RoleOptions", engine: "Engine | None" = None) -> None:
    from toolcell.stack.private_redis import RedisUser
    from toolcell_runtime.telemetry import configure_logging

    configure_logging(name, json=options.json_logs)
    _never_import_from_working_folder()
    with ExitStack() as held:
        if settings.redis_url is None:
            settings = held.enter_context(closing(RedisUser(settings))).settings_for_roles()
        if name == "worker":
            from toolcell_workers.role import run_worker

            run_worker(settings, options, engine)
        else:
            from toolcell.loop.role import run_orchestrator

            run_orchestrator(settings, options)


def _resume_gc() -> None:
    gc.set_threshold(*_USUAL_GC_THRESHOLDS)


def _never_import_from_working_folder() -> None:
    """While Celery starts, the working folder is first on `sys.path`, where a file could shadow a library."""
    with suppress(FileNotFoundError):  # The folder has been deleted.
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path_importer_cache[folder] = None


def _serve_parent(name: str, stack_id: str) -> None:
    """The other end of a `RoleProcess`. Settings come on stdin. A further byte, or its end, means stop."""
    may_stop = threading.Event()

    def on_ready() -> None:
        _resume_gc()
        may_stop.set()
        tell_parent(READY)

    gc.set_threshold(_STARTING_GC_THRESHOLD)
    try:
        if name == "worker":  # Its settings may be some time in coming.
            import_module("toolcell_workers.engine.engine")
        if not sys.stdin.buffer.peek():  # type: ignore[union-attr]
            return  # A spare that was never needed.
        settings, first_load = pickle.load(sys.stdin.buffer)
        # SIGTERM kills a role that is not ready yet, so one that is starting a container gets to finish.
        if first_load is None:
            may_stop.set()
        threading.Thread(
            target=_end_with_parent, args=[may_stop, settings.drain_seconds], daemon=True
        ).start()
        with _head_start(settings, first_load) as engine:
            from toolcell_runtime.role import RoleOptions

            options = RoleOptions(stack_id=stack_id, on_ready=on_ready, id=engine.worker_id if engine else "")
            _serve(name, settings, options, engine)
    except ToolcellError as error:
        tell_parent(str(error))
    except Exception:
        traceback.print_exc()
    finally:
        _end_process_group()


@contextmanager
def _head_start(settings: "Settings", first_load: "ToolsetSource | None") -> "Iterator[Engine | None]":
    """Start the container for the first load now. It takes as long as the rest of the worker's imports."""
    if first_load is None:
        yield None
        return
    from toolcell_workers.engine.engine import Engine

    with closing(Engine(settings)) as engine:
        engine.expect(first_load)
        yield engine


def _end_with_parent(may_stop: threading.Event, drain_seconds: float) -> None:
    sys.stdin.buffer.read(1)
    may_stop.wait(_READY_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    from toolcell_runtime.role import SAVING_SECONDS

    time.sleep(drain_seconds + SAVING_SECONDS + _EXIT_SECONDS)
    _end_process_group()


def _end_process_group() -> None:
    """End at once, and kill whatever the role had started, such as a download of wheels."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve_parent(*sys.argv[1:])
