"""Starts a role. This is the only code that knows both the orchestrator and the workers."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

from pydantic import SecretStr

from toolcell.stack.private_redis import RedisUser
from toolcell.stack.processes import READY, tell_parent
from toolcell_proto.errors import ToolcellError
from toolcell_runtime.role import SAVING_SECONDS, RoleOptions
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import configure_logging

_EXIT_SECONDS = SAVING_SECONDS + 20  # How long after its drain an embedded role may take to end.


def run_role(name: str, settings: Settings, options: RoleOptions) -> NoReturn:
    """Serve until SIGTERM or SIGINT, then exit. With no Redis configured, the role joins the private one."""
    _serve(name, settings, options)
    os._exit(0)  # Python would wait for Celery's pool threads.


def _serve(name: str, settings: Settings, options: RoleOptions) -> None:
    configure_logging(name, json=options.json_logs)
    _never_import_from_working_folder()
    with ExitStack() as held:
        if settings.redis_url is None:
            url = held.enter_context(closing(RedisUser(settings))).url
            settings = settings.model_copy(update={"redis_url": SecretStr(url)})
        if name == "worker":
            from toolcell_workers.role import run_worker

            run_worker(settings, options)
        else:
            from toolcell.loop.role import run_orchestrator

            run_orchestrator(settings, options)


def _never_import_from_working_folder() -> None:
    """While Celery starts, the working folder is first on `sys.path`, where a file could shadow a library."""
    with suppress(FileNotFoundError):  # The folder has been deleted.
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path_importer_cache[folder] = None


def _serve_parent(name: str, stack_id: str) -> None:
    """The other end of a `RoleProcess`. Settings come on stdin. A further byte, or its end, means stop."""
    try:
        settings = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, args=[settings.drain_seconds], daemon=True).start()
        _serve(name, settings, RoleOptions(stack_id=stack_id, on_ready=lambda: tell_parent(READY)))
    except ToolcellError as error:
        tell_parent(str(error))
    except Exception:
        traceback.print_exc()
    finally:
        _end_process_group()


def _end_with_parent(drain_seconds: float) -> None:
    sys.stdin.buffer.read(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(drain_seconds + _EXIT_SECONDS)
    _end_process_group()


def _end_process_group() -> None:
    """End at once, and kill whatever the role had started, such as a download of wheels."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve_parent(*sys.argv[1:])
