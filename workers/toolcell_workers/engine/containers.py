"""Every request that sandboxes make of Docker. None of them is on the path of a warm call."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from docker.errors import APIError

from toolcell_proto.errors import UnavailableError
from toolcell_proto.limits import MB
from toolcell_proto.wire.layout import MACHINE_OUT_OF_MEMORY
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.checks import check_engine, check_no_swap
from toolcell_workers.engine.connection import (
    ENGINE_ERRORS,
    connect_docker,
    engine_errors,
    events_so_far,
    post,
    read_clock,
)
from toolcell_workers.engine.options import WORKER_LABEL, ContainerSpec, container_config
from toolcell_workers.engine.stream import AttachStream

logger = logging.getLogger(__name__)

REQUEST_SECONDS = 20
HEARTBEAT_SECONDS = 3
ABANDONED_SECONDS = 30
_STARTS_AT_ONCE = 4  # More only makes the engine slower at each.
_CONFLICT = 409
_RETRIES = 2
_RETRY_SECONDS = 0.2
_SWAP_CHECK_SECONDS = 60  # Swap can be turned on at any time.
_SHIM_BYTES = 8 * MB  # The engine's own process for a container, which is outside its cgroup.

Reply = TypeVar("Reply")


class Container(NamedTuple):
    name: str
    stream: AttachStream


class Containers:
    def __init__(self, settings: Settings, worker_id: str) -> None:
        self._settings = settings
        self._worker_id = worker_id
        self._client = connect_docker()
        self._docker = self._client.api
        self._docker.timeout = REQUEST_SECONDS
        self._info = check_engine(self._client, settings)
        self._next_swap_check = 0.0
        self.engine_memory_bytes: int = settings.engine_memory or self._info["MemTotal"]
        # Machines that were cloned from one image share an engine's id, but not their names.
        self.engine_id = hashlib.sha256(f"{self._info['ID']} {self._info['Name']}".encode()).hexdigest()[:12]
        self._owned: dict[str, Container | None] = {}
        """This worker's containers, by name. None while it is being started or removed."""
        self._changed = threading.Condition()
        self._starting = threading.Semaphore(_STARTS_AT_ONCE)
        self._closed = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="sandbox heartbeats", daemon=True).start()

    def start(self, image: str, spec: ContainerSpec) -> Container:
        # The name is chosen first, so a request that timed out can be repeated without making a second.
        name = f"toolcell-sandbox-{os.urandom(8).hex()}"
        config = container_config(image, spec, self._worker_id, self._settings, self._info)
        container: Container | None = None
        with self._starting, engine_errors("Docker could not start a sandbox"):
            if not self._info.get("SwapLimit") and time.monotonic() >= self._next_swap_check:
                check_no_swap(self._client, self._info, image)
                self._next_swap_check = time.monotonic() + _SWAP_CHECK_SECONDS
            self._own(name, None)
            try:
                _with_retries(self._create, name, config)
                # Attached before it starts, so that it ends with the connection if the worker dies.
                container = _with_retries(self._attach, name)
                _with_retries(self._docker.start, name)
                self._own(name, container)
            except BaseException:
                if container:
                    container.stream.close()
                self._remove(name)
                raise
        return container

    def discard(self, container: Container) -> None:
        """Remove a container, without waiting."""
        with self._changed:
            if self._owned.get(container.name) is not container:
                return
            self._owned[container.name] = None
        container.stream.close()
        threading.Thread(target=self._remove, args=[container.name], name="sandbox removal").start()

    def kill(self, container: Container) -> None:
        """Return once its processes have ended, as far as Docker can be reached."""
        with suppress(*ENGINE_ERRORS):
            self._docker.kill(container.name)

    def measure(self, container: Container) -> int | None:
        """The bytes that ending it would free, files in tmpfs included. None if Docker does not say."""
        try:
            stats: Any = self._docker.stats(container.name, stream=False, one_shot=True)
        except ENGINE_ERRORS as error:
            logger.debug("Did not measure %s: %s", container.name, error)
            return None
        return held_bytes(stats.get("memory_stats") or {})

    def ran_out_of_memory(self, container: Container) -> bool:
        """For a container that has died. It has removed itself, so only the engine's events can tell.

        Raises UnavailableError if it was the machine that ran out.
        """
        with engine_errors("Docker stopped answering while the tool ran"):
            with suppress(APIError):
                self._docker.wait(container.name, timeout=REQUEST_SECONDS, condition="removed")
            events = events_so_far(self._docker, container.name, "oom", "die")
        if any(each["Actor"]["Attributes"].get("exitCode") == str(MACHINE_OUT_OF_MEMORY) for each in events):
            raise UnavailableError(
                "The sandbox was ended because Docker's machine ran out of memory, though the tool was "
                "within its limit. If the engine may use less than its machine has, set `engine_memory`."
            )
        return any(each["Action"] == "oom" for each in events)

    @engine_errors("Docker did not list its containers")
    def reap(self, live_workers: Callable[[], set[str]]) -> None:
        """Remove the containers that cannot remove themselves.

        Another worker's running container is never touched: that worker may belong to another Redis, and if
        it is dead or frozen, the supervisor leaves by itself.
        """
        for found in self._docker.containers(all=True, filters={"label": WORKER_LABEL}):
            name, worker = found["Names"][0].lstrip("/"), found["Labels"][WORKER_LABEL]
            if worker == self._worker_id:
                abandoned = name not in self._owned
            else:
                stuck = found["State"] != "running" and worker not in live_workers()
                abandoned = stuck and read_clock(self._docker) - found["Created"] > ABANDONED_SECONDS
            if abandoned:
                self._remove(name)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            running = [container for container in self._owned.values() if container]
        for container in running:
            self.discard(container)
        with self._changed:
            self._changed.wait_for(lambda: not self._owned, REQUEST_SECONDS)
        self._docker.close()

    def _own(self, name: str, container: Container | None) -> None:
        with self._changed:
            if self._closed.is_set():
                raise UnavailableError("The worker is shutting down.")
            self._owned[name] = container

    def _create(self, name: str, config: dict[str, Any]) -> None:
        try:
            self._docker.create_container_from_config(config, name)  # type: ignore[no-untyped-call]
        except APIError as error:
            if error.status_code != _CONFLICT:  # An earlier try got through after all.
                raise

    def _attach(self, name: str) -> Container:
        # The client's `attach_socket` has no public way to the socket itself, or to closing it.
        response = post(
            self._docker,
            f"/containers/{name}/attach?stdin=1&stdout=1&stderr=1&stream=1",
            headers={"Connection": "Upgrade", "Upgrade": "tcp"},
            timeout=REQUEST_SECONDS,
        )
        return Container(name, AttachStream(response.raw.connection.sock, response.close))

    def _remove(self, name: str) -> None:
        try:
            try:
                self._docker.remove_container(name, force=True)
            except APIError as error:
                if error.status_code != _CONFLICT:  # It is removing itself.
                    raise
                self._docker.wait(name, timeout=REQUEST_SECONDS, condition="removed")
        except ENGINE_ERRORS as error:
            logger.debug("Did not remove %s, which is gone or will be reaped: %s", name, error)
        with self._changed:
            self._owned.pop(name, None)
            self._changed.notify_all()

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            for container in list(self._owned.values()):
                if container:
                    container.stream.send_heartbeat()


def held_bytes(memory_stats: dict[str, Any]) -> int | None:
    """A cgroup's usage, less the cache of files on disk. Version 1 counts nested cgroups under `total_`."""
    if not (usage := memory_stats.get("usage")):
        return None
    counters = memory_stats.get("stats") or {}
    cache = (
        counters.get(f"total_{name}", counters.get(name, 0)) for name in ("active_file", "inactive_file")
    )
    return int(max(0, usage - sum(cache)) + _SHIM_BYTES)


def _with_retries(request: Callable[..., Reply], *arguments: object) -> Reply:
    """Repeat a request that the engine did not answer. One that it refused is not repeated."""
    for _ in range(_RETRIES):  # Importing tenacity would hold up a worker's first container.
        try:
            return request(*arguments)
        except APIError:
            raise
        except OSError:
            time.sleep(_RETRY_SECONDS)
    return request(*arguments)
