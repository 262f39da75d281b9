"""Provides sandboxes: warm ones from the pool, and new ones from an image and a container."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from toolcell_proto.errors import UnavailableError
from toolcell_proto.limits import MB
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import SpanName
from toolcell_proto.tools import ToolsetSource
from toolcell_proto.wire.messages import Lifetime, Setup
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.engine import Engine
from toolcell_workers.engine.images import Images
from toolcell_workers.engine.options import ContainerSpec
from toolcell_workers.network.trust import authorities_for
from toolcell_workers.sandbox.meter import Idle
from toolcell_workers.sandbox.pool import Pool
from toolcell_workers.sandbox.sandbox import Sandbox
from toolcell_workers.secrets import placeholder_for

_MOST_IDLE_BYTES = 4096 * MB
_STARTED_AHEAD = 2  # For a toolset that uses each container once.


class SandboxKey(NamedTuple):
    """Only calls that agree in all of this ever share a container."""

    toolset_id: str
    tenant: str
    permissions: str
    """As JSON."""
    spec: ContainerSpec
    lifetime: Lifetime = "call"


class Provisioner:
    def __init__(
        self,
        settings: Settings,
        store: FileStore,
        engine: Engine,
        images: Images,
        fetch_bundle: Callable[[str, str], bytes],
    ) -> None:
        self._settings = settings
        self._store = store
        self._containers = containers = engine.containers
        self._images = images
        self._fetch_bundle = fetch_bundle
        idle_bytes: int | None = settings.pool_memory
        if idle_bytes is None:
            idle_bytes = min(_MOST_IDLE_BYTES, containers.engine_memory_bytes // 4)
        self._pool: Pool[SandboxKey, Sandbox] = Pool(idle_bytes)
        self._standby = engine.standby
        self.take_warm, self.start_ahead = self._pool.take, self._pool.start_ahead
        self.has_enough_idle, self.recount = self._pool.has_enough_idle, self._pool.recount
        self.engine_id, self.engine_memory_bytes = containers.engine_id, containers.engine_memory_bytes

    @property
    def idle_bytes(self) -> int:
        return self._pool.idle_bytes + self._standby.idle_bytes

    def list_idle(self) -> list[Idle]:
        return [Idle(*each) for each in self._pool.list_idle()]

    def evict(self, size_bytes: int) -> int:
        """Try to free this much of what is idle, and return what was freed."""
        freed_bytes = self._pool.evict(size_bytes)
        if freed_bytes < size_bytes:
            freed_bytes += self._standby.idle_bytes
            self._standby.maintain(idle_seconds=0)
        return freed_bytes

    def start_cold(self, key: SandboxKey, toolset: ToolsetSource, attempt: Attempt) -> Sandbox:
        start = partial(self._start, key, toolset, self._images.ensure(toolset, attempt))
        with attempt.span(SpanName.COLD_START):
            sandbox = self._pool.wait_for(key, start, lambda: attempt.stopped)
        if sandbox is None:
            raise UnavailableError("The call was stopped before it had a sandbox.")
        return sandbox

    def give_back(self, key: SandboxKey, sandbox: Sandbox, reusable: bool, single_use: bool = False) -> None:
        """With `single_use`, a container serves one call, and the next are started ahead."""
        if single_use:
            self._pool.start_ahead(key, _STARTED_AHEAD)
            reusable = False
        self._pool.give_back(key, sandbox, reusable=reusable)

    def count_by_toolset(self) -> dict[str, int]:
        held: Counter[str] = Counter()
        for key, count in self._pool.counts().items():
            held[key.toolset_id] += count
        return dict(held)

    def drop_deleted(self, has_files: Callable[[str, str], bool]) -> None:
        """Remove the idle sandboxes that hold files of a workspace that has been deleted."""

        def is_deleted(key: SandboxKey, sandbox: Sandbox) -> bool:
            id = sandbox.workspace_id
            return bool(id and sandbox.may_hold_files and not has_files(key.tenant, id))

        self._pool.evict_if(is_deleted)

    def maintain(self) -> None:
        self._pool.reclaim(self._settings.idle_seconds)
        self._standby.maintain(self._settings.idle_seconds)

    def _start(self, key: SandboxKey, toolset: ToolsetSource, image: str) -> Sandbox:
        permissions = Permissions.model_validate_json(key.permissions)
        bound = [name for name in permissions.secrets if name in self._settings.secret_hosts]
        setup = Setup(
            memory_bytes=key.spec.memory_bytes,
            lifetime=key.lifetime,
            has_workspace=key.spec.has_workspace,
            allowlist=key.spec.allowlist,
            modules=toolset.modules,
            preload=toolset.preload,
            secret_names=() if toolset.mcp else [name for name in permissions.secrets if name not in bound],
            server_command=toolset.mcp.command if toolset.mcp else (),
            server_secret_names=toolset.mcp.permissions.secrets if toolset.mcp else (),
            env=toolset.env | {name: placeholder_for(name) for name in bound},
            authorities=authorities_for(has_bound_secrets=bool(bound)) if permissions.network else "",
        )
        bundle = self._fetch_bundle(key.tenant, toolset.bundle)
        container = self._standby.take(image, key.spec) or self._containers.start(image, key.spec)
        try:
            sandbox = Sandbox(self._containers, container, key.spec, self._store)
            sandbox.set_up(setup, bundle, self._settings.load_seconds)
        except BaseException:
            self._containers.discard(container)
            raise
        return sandbox
