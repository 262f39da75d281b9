"""A worker or an orchestrator that lives as long as the process that started it."""

import os
import pickle
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from toolcell.stack.private_redis import lock_redis
from toolcell.stack.processes import READY, start_module
from toolcell_proto.errors import UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings

MAX_START_SECONDS = 120


class RoleProcess:
    """Until `serve` is called, the process only imports. It touches neither Redis nor Docker."""

    def __init__(
        self, name: str, stack_id: str, settings: Settings, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.is_spare = True
        self.ended = threading.Event()
        self._log = settings.folder("logs") / f"{name}.log"
        self._answer = ""
        self._answered = threading.Event()
        self._parent_pid = os.getpid()
        self._inherited = _inheritance()
        # The role keeps Redis running too, so that it can hand back its work after the client has gone.
        with lock_redis(settings) as redis_lock:
            self._process = start_module(
                "toolcell.stack.launch", name, stack_id, log=self._log, locks=[redis_lock], env=env
            )
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def ready(self) -> bool:
        return self._answer == READY

    @property
    def is_as_new(self) -> bool:
        """Whether it is what a process that was started now would be. A secret may have been set since."""
        return not self.ended.is_set() and self._inherited == _inheritance()

    def serve(self, settings: Settings, first_load: ToolsetSource | None = None) -> Self:
        """A worker starts a container for `first_load` at once."""
        self.is_spare = False
        self._send(pickle.dumps((settings, first_load)))
        return self

    def wait_until_ready(self) -> None:
        self._answered.wait(MAX_START_SECONDS)
        if not self.ready:
            raise UnavailableError(self._answer or f"The {self.name} did not start. See {self._log}.")

    def stop(self) -> None:
        """Ask it to drain and end. Closing its stdin is not enough: a fork of ours may have a copy."""
        if os.getpid() != self._parent_pid:  # A fork must not stop its parent's roles.
            return
        if self.is_spare:
            self._process.kill()
        else:
            self._send(b".")

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # It has ended.
            self._process.stdin.write(data)

    def _watch(self) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process.stdin, self._process.stdout as answers:
            self._answer = answers.read().decode()
            if not self.ready:
                self.ended.set()
            self._answered.set()
            self._process.wait()
        self.ended.set()


def _inheritance() -> object:
    """What a child takes from this process as it starts."""
    try:
        folder = Path.cwd()
    except FileNotFoundError:  # It has been deleted.
        folder = None
    return os.getpid(), os.geteuid(), os.getegid(), folder, dict(os.environ)
