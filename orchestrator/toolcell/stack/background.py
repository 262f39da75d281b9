"""The stack that `toolcell up` keeps in the background: Redis, Jaeger, and roles that serve every client."""

import fcntl
import os
import signal
import time
from contextlib import ExitStack, closing, suppress

from toolcell.stack.private_redis import RedisUser
from toolcell.stack.processes import READY, is_locked, lock_file, start_module, tell_parent
from toolcell.stack.role_process import RoleProcess
from toolcell_proto.errors import ToolcellError, UnavailableError, UsageError
from toolcell_proto.message import Message
from toolcell_runtime.settings import Settings, load_settings

ROLES = ("worker", "orchestrator")

_RESTART_SECONDS = 1


class Background(Message):
    pid: int
    jaeger_url: str | None
    without_jaeger: str | None
    """Why there is no Jaeger."""


def find_background(settings: Settings) -> Background | None:
    """The background stack, if its roles are ready and it is not stopping."""
    folder = settings.folder("stack")
    if is_locked(folder / "up.lock"):
        with suppress(FileNotFoundError):
            return Background.model_validate_json((folder / "up.json").read_bytes())
    return None


def start_background(settings: Settings) -> Background:
    if settings.redis_url:
        raise UsageError(
            "`toolcell up` runs the embedded stack, and TOOLCELL_REDIS_URL names another Redis. "
            "Unset it, or attach roles to that Redis with `toolcell worker` and `toolcell orchestrator`."
        )
    folder, log = settings.folder("stack"), settings.folder("logs") / "up.log"
    with lock_file(folder / "up-gate.lock", fcntl.LOCK_EX):
        if running := find_background(settings):
            return running
        with lock_file(folder / "up.lock", fcntl.LOCK_EX) as alive:  # Waits for one that is stopping.
            (folder / "up.json").unlink(missing_ok=True)
            process = start_module("toolcell.stack.background", log=log, locks=[alive])
        assert process.stdin and process.stdout
        with process.stdin, process.stdout:
            try:
                answer = process.stdout.read().decode()
            except KeyboardInterrupt:
                process.terminate()
                raise
    if running := find_background(settings):
        return running
    raise UnavailableError(answer or f"The stack did not start. See {log}.")


def stop_background(settings: Settings) -> bool:
    """Let its roles drain, and wait until they have. False if it was not running."""
    folder = settings.folder("stack")
    with lock_file(folder / "up-gate.lock", fcntl.LOCK_EX):
        if running := find_background(settings):
            os.kill(running.pid, signal.SIGTERM)
        lock_file(folder / "up.lock", fcntl.LOCK_SH).close()
    return running is not None


def _serve(settings: Settings, held: ExitStack) -> None:
    from toolcell.stack.jaeger import start_jaeger

    settings = held.enter_context(closing(RedisUser(settings))).settings_for_roles()
    jaeger = start_jaeger(settings, held)
    env = jaeger.env | dict(os.environ)
    roles = {name: RoleProcess(name, "", settings, env).serve(settings) for name in ROLES}
    held.callback(_drain, roles)
    for role in roles.values():
        role.wait_until_ready()

    record = settings.folder("stack") / "up.json"
    temporary = record.with_suffix(".new")
    temporary.write_text(
        Background(pid=os.getpid(), jaeger_url=jaeger.url, without_jaeger=jaeger.why_absent).model_dump_json()
    )
    temporary.replace(record)
    held.callback(record.unlink, missing_ok=True)
    tell_parent(READY)
    while record.parent.exists():  # Once TOOLCELL_HOME is deleted, `toolcell down` cannot find this process.
        time.sleep(_RESTART_SECONDS)
        for name, role in roles.items():
            if role.ended.is_set():
                roles[name] = RoleProcess(name, "", settings, env).serve(settings)


def _drain(roles: dict[str, RoleProcess]) -> None:
    for role in roles.values():
        role.stop()
    for role in roles.values():
        role.ended.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            _serve(load_settings(), stack)
        except ToolcellError as error:
            tell_parent(str(error))
