import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from toolcell_proto.limits import MB
from toolcell_workers.engine.containers import Container, Containers
from toolcell_workers.engine.options import DEFAULT_SPEC, ContainerSpec, default_spec

_IDLE_BYTES = 32 * MB

Key = tuple[str, ContainerSpec]


class Standby:
    """One running container that has no toolset yet, so that a new or edited toolset starts sooner.

    It has the default spec, in which every toolset is described, and the image last used with that spec.
    """

    def __init__(self, containers: Containers) -> None:
        self._containers = containers
        self._starter = ThreadPoolExecutor(1, "standby")
        self._lock = threading.Lock()
        self._held: dict[Key, Future[Container]] = {}
        self._wanted: Key | None = None
        self._wanted_at = 0.0

    @property
    def idle_bytes(self) -> int:
        return _IDLE_BYTES * len(self._held)

    def prepare(self, image: str) -> None:
        """Have a worker's first container started, without waiting for it."""
        with self._lock:
            self._start(self._want(image, DEFAULT_SPEC))

    def take(self, image: str, spec: ContainerSpec) -> Container | None:
        """One that is still starting is waited for, since a new one would take longer."""
        if spec != default_spec(spec.total_bytes):
            return None
        with self._lock:
            started = self._held.pop(self._want(image, spec), None)
        if started is None or started.exception():
            return None
        if not started.result().stream.is_quiet():
            self._discard(started)
            return None
        return started.result()

    def maintain(self, idle_seconds: float) -> None:
        with self._lock:
            wanted = self._wanted if time.monotonic() - self._wanted_at < idle_seconds else None
            for key, started in list(self._held.items()):
                if key != wanted or (started.done() and started.exception()):
                    self._held.pop(key).add_done_callback(self._discard)
            if wanted is None or self._held:
                return
            started = self._start(wanted)
        started.result()

    def _want(self, image: str, spec: ContainerSpec) -> Key:
        # An allotment that covers all of the limits makes no difference to the container.
        self._wanted = image, DEFAULT_SPEC if spec.total_bytes >= DEFAULT_SPEC.wanted_bytes else spec
        self._wanted_at = time.monotonic()
        return self._wanted

    def _start(self, key: Key) -> Future[Container]:
        self._held[key] = self._starter.submit(self._containers.start, *key)
        return self._held[key]

    def _discard(self, started: Future[Container]) -> None:
        if not started.exception():
            self._containers.discard(started.result())
