import threading
import time

from toolcell_proto.limits import MB
from toolcell_workers.engine.containers import Container, Containers
from toolcell_workers.engine.options import ContainerSpec, default_spec

_IDLE_BYTES = 32 * MB

Key = tuple[str, ContainerSpec]


class Standby:
    """One running container that has no toolset yet, so that a new or edited toolset starts sooner.

    It has the default spec, in which every toolset is described, and the image last used with that spec.
    """

    def __init__(self, containers: Containers) -> None:
        self._containers = containers
        self._lock = threading.Lock()
        self._ready: dict[Key, Container] = {}
        self._wanted: Key | None = None
        self._wanted_at = 0.0

    @property
    def idle_bytes(self) -> int:
        return _IDLE_BYTES * len(self._ready)

    def take(self, image: str, spec: ContainerSpec) -> Container | None:
        if spec != default_spec(spec.total_bytes):
            return None
        with self._lock:
            self._wanted, self._wanted_at = (image, spec), time.monotonic()
            container = self._ready.pop((image, spec), None)
        if container and not container.stream.is_quiet():
            self._containers.discard(container)
            return None
        return container

    def maintain(self, idle_seconds: float) -> None:
        with self._lock:
            wanted = self._wanted if time.monotonic() - self._wanted_at < idle_seconds else None
            for key in self._ready.keys() - {wanted}:
                self._containers.discard(self._ready.pop(key))
        if wanted and not self._ready:
            self._ready[wanted] = self._containers.start(*wanted)
