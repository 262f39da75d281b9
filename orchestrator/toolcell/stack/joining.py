"""Finds the stack that a client works with, and starts what is missing from it."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from toolcell.stack.background import find_background
from toolcell.stack.private_redis import RedisUser
from toolcell.stack.role_process import RoleProcess
from toolcell_proto.errors import UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings

# Once a client has closed, nobody waits for its calls. This is enough to export its last job's trace.
_DRAIN_SECONDS = 2


class Stack:
    """A Redis with roles that somebody else runs.

    A client shares this with its toolsets, jobs and sessions. It closes itself once all of them are dropped.
    """

    id = ""
    """Empty for the shared stack. A client's own has an id, and its roles take only work with that id."""

    def __init__(self, redis_url: str, jaeger_url: str | None, redis: RedisUser | None = None) -> None:
        self.redis_url = redis_url
        self.jaeger_url = jaeger_url
        self._held = ExitStack()
        if redis:
            self._held.callback(redis.close)
        self._dropped = weakref.finalize(self, _close_in_thread, self._held)
        self._dropped.atexit = False  # The end of the process closes its pipes and locks.

    def ensure_roles(self, *names: str) -> None:
        """Start those that are not running, all at once. Only a worker is waited for.

        This is cheap to repeat, and a later call raises why an orchestrator could not start.
        """

    def expect_load(self, toolset: ToolsetSource) -> None:
        """Start a worker if none is running, without waiting. It starts the toolset's container at once."""

    def before_closing(self, action: Callable[[], None]) -> None:
        """`action` runs before the roles stop. It must not refer to this stack, which it would keep."""
        self._held.callback(action)

    def close(self) -> None:
        self._dropped.detach()
        self._held.close()


class _OwnStack(Stack):
    """The private Redis, with roles that have this client's environment and take only its work."""

    def __init__(self, settings: Settings, *, spare_worker: bool) -> None:
        self.id = os.urandom(6).hex()
        self._roles = {"worker": RoleProcess("worker", self.id, settings)} if spare_worker else {}
        try:
            redis = RedisUser(settings)
        except BaseException:
            _stop_roles(self._roles)
            raise
        super().__init__(redis.url, settings.jaeger_url, redis)
        drain_seconds = min(settings.drain_seconds, _DRAIN_SECONDS)
        self._settings = redis.settings_for_roles().model_copy(update={"drain_seconds": drain_seconds})
        self._lock = threading.Lock()
        self._closed = False
        self.before_closing(partial(_stop_roles, self._roles))

    def ensure_roles(self, *names: str) -> None:
        for role in [self._running(name) for name in names]:
            if not role.ready and (role.name == "worker" or role.ended.is_set()):
                self._wait_for(role)

    def expect_load(self, toolset: ToolsetSource) -> None:
        self._running("worker", toolset)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        super().close()

    def _running(self, name: str, first_load: ToolsetSource | None = None) -> RoleProcess:
        """The role, started if it never was or has died. One that failed to start is kept, to raise why."""
        with self._lock:
            if self._closed:
                raise UnavailableError("This client is closed. Make a new one.")
            role = self._roles.get(name)
            if role and role.is_spare and not role.is_as_new:
                role.stop()
                role = None
            if role is None or (role.ready and role.ended.is_set()):
                role = self._roles[name] = RoleProcess(name, self.id, self._settings)
            if role.is_spare:
                role.serve(self._settings, first_load)
            return role

    def _wait_for(self, role: RoleProcess) -> None:
        try:
            role.wait_until_ready()
        except UnavailableError:
            role.stop()
            with self._lock:  # The next call tries again: the user may have started Docker by then.
                if self._roles.get(role.name) is role:
                    del self._roles[role.name]
            raise


def join_stack(settings: Settings, *, spare_worker: bool = False) -> Stack:
    """With `spare_worker`, an embedded stack starts its worker's imports now, before the worker is needed."""
    if settings.redis_url:
        return Stack(settings.redis_url.get_secret_value(), settings.jaeger_url)
    if background := find_background(settings):
        redis = RedisUser(settings)
        return Stack(redis.url, settings.jaeger_url or background.jaeger_url, redis)
    return _OwnStack(settings, spare_worker=spare_worker)


def _stop_roles(roles: dict[str, RoleProcess]) -> None:
    for role in list(roles.values()):
        role.stop()


def _close_in_thread(held: ExitStack) -> None:
    """The garbage collector can run in any thread, and under any lock, so it must not wait for anything."""
    with suppress(RuntimeError):  # Python is shutting down.
        threading.Thread(target=held.close, name="toolcell-close", daemon=True).start()
