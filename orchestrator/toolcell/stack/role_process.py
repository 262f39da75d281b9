"""A worker or an orchestrator that lives as long as the process that started it."""

import pickle
import threading
from collections.abc import Mapping
from contextlib import suppress

from toolcell.stack.private_redis import lock_redis
from toolcell.stack.processes import READY, start_module
from toolcell_proto.errors import UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings

MAX_START_SECONDS = 120


class RoleProcess:
    def __init__(
        self,
        name: str,
        stack_id: str,
        settings: Settings,
        env: Mapping[str, str] | None = None,
        first_load: ToolsetSource | None = None,
    ) -> None:
        self.name = name
        self._log = settings.folder("logs") / f"{name}.log"
        self._answer = ""
        self._answered = threading.Event()
        self.ended = threading.Event()
        # The role keeps Redis running too, so that it can hand back its work after the client has gone.
        with lock_redis(settings) as redis_lock:
            self._process = start_module(
                "toolcell.stack.launch", name, stack_id, log=self._log, locks=[redis_lock], env=env
            )
        self._send(pickle.dumps((settings, first_load)))
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def ready(self) -> bool:
        return self._answer == READY

    def wait_until_ready(self) -> None:
        self._answered.wait(MAX_START_SECONDS)
        if not self.ready:
            raise UnavailableError(self._answer or f"The {self.name} did not start. See {self._log}.")

    def stop(self) -> None:
        """Ask it to drain and end. Closing its stdin is not enough: a fork of ours may have a copy."""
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
