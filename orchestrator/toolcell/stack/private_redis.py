"""Joining the private Redis. The first client starts it, and it stops when the last one has gone."""

import fcntl
import logging
import os
import select
import sys
import threading
from typing import IO

from pydantic import SecretStr

from toolcell.stack.processes import READY, is_locked, lock_file, start_module
from toolcell_proto.errors import UnavailableError
from toolcell_runtime.settings import Settings

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 3
_WATCH_SECONDS = 0.5
_RETRY_SECONDS = 5.0


def lock_redis(settings: Settings) -> IO[bytes]:
    """Keep the private Redis from stopping until the result is closed."""
    return lock_file(settings.folder("stack") / "users.lock", fcntl.LOCK_SH)


class RedisUser:
    """Keeps the private Redis running until it is closed, and replaces its daemon if that is killed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = settings.folder("stack")
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._lock = lock_redis(settings)
        try:
            self._ensure_daemon()
            self.url = (self._folder / "url").read_text()
        except BaseException:
            self._lock.close()
            raise
        threading.Thread(target=self._watch, name="toolcell-redis", daemon=True).start()

    def settings_for_roles(self) -> Settings:
        return self._settings.model_copy(update={"redis_url": SecretStr(self.url)})

    def close(self) -> None:
        if os.getpid() == self._pid and not self._lock.closed:
            self._closed.set()
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # Closing is not enough: a fork of ours may have a copy.
        self._lock.close()

    def _ensure_daemon(self) -> None:
        with lock_file(self._folder / "gate.lock", fcntl.LOCK_EX) as starting:
            if not is_locked(self._folder / "keeper.lock"):
                _start_daemon(self._settings, starting)

    def _watch(self) -> None:
        seconds = _WATCH_SECONDS
        while not self._closed.wait(seconds):
            seconds = _WATCH_SECONDS
            try:
                if not os.fstat(self._lock.fileno()).st_nlink:  # TOOLCELL_HOME has been deleted.
                    return
                if not is_locked(self._folder / "keeper.lock"):
                    self._ensure_daemon()
            except (OSError, ValueError, UnavailableError) as error:
                if not self._closed.is_set():
                    logger.warning("Cannot restart the private Redis: %s", error)
                seconds = _RETRY_SECONDS


def _start_daemon(settings: Settings, starting: IO[bytes]) -> None:
    folder, log = settings.folder("stack"), settings.folder("logs") / "redis.log"
    with lock_file(folder / "keeper.lock", fcntl.LOCK_EX) as running:
        locks = (starting, running)
        arguments = [folder, log, settings.redis_image, *(lock.fileno() for lock in locks)]
        daemon = start_module("toolcell.stack.redis_daemon", *map(str, arguments), log=log, locks=locks)
    assert daemon.stdin and daemon.stdout
    threading.Thread(target=daemon.wait, daemon=True).start()  # Reaps it, so that it leaves no zombie.
    with daemon.stdin, daemon.stdout:
        answering = select.poll()
        answering.register(daemon.stdout)
        if not answering.poll(_SILENT_SECONDS * 1000) and sys.stderr.isatty():
            print(f"Waiting for Redis to start. Its progress is in {log}.", file=sys.stderr)
        answer = daemon.stdout.read().decode()
    if answer != READY:
        raise UnavailableError(
            "toolcell could not start its private Redis. Install redis-server or valkey-server, "
            f"or have Docker running and able to pull {settings.redis_image}, or set TOOLCELL_REDIS_URL.\n"
            f"{answer or f'See {log}.'}"
        )
