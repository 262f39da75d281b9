"""What Docker is asked for, with the leak that each restriction closes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from toolcell_proto.limits import MAX_BUNDLE_BYTES
from toolcell_proto.wire.allowlist import DNS_ADDRESS, Allowlist
from toolcell_proto.wire.layout import RUNNER, SCRATCH, SHARED_MEMORY, TEMPLATE_UID, TOOLSET, WORKSPACE
from toolcell_runtime.ledger.memory import PLAIN_TOOL, SHARED_MEMORY_BYTES, Allotment, sandbox_bytes
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.seccomp import seccomp_profile

WORKER_LABEL = "toolcell.worker"
MAX_PROCESSES = 256
MAX_FILES = 131072
"""In each writable place."""
MAX_OPEN_FILES = 4096
OOM_SCORE = 900
"""When the machine runs out of memory, the kernel ends a sandbox before the engine or a worker.

A tool's processes have 1000, so they go before their supervisor, whose score they cannot change.
"""

_START = (
    f"import sys; sys.path.insert(0, {RUNNER!r}); "
    "from toolcell_runner.supervisor.main import Supervisor; Supervisor().serve()"
)
# Names go to the relay exactly as written, and the machine's search domains stay unknown.
_RELAY_DNS = {"Dns": [DNS_ADDRESS[0]], "DnsSearch": ["."], "DnsOptions": ["ndots:0"]}


class ContainerSpec(NamedTuple):
    """All that is fixed when a container is created. Any toolset with this spec can use it."""

    memory_bytes: int
    disk_bytes: int
    has_workspace: bool = False
    allowlist: Allowlist | None = None
    """None for a sandbox with no network."""
    total_bytes: int = 0
    """What the ledger allots it, which may be less than its limits come to. Zero for no such bound."""

    @property
    def wanted_bytes(self) -> int:
        """Files in tmpfs count as memory. The supervisor holds the processes to their own share."""
        return sandbox_bytes(self.memory_bytes, self.disk_bytes, self.has_workspace)


def default_spec(total_bytes: int = 0) -> ContainerSpec:
    """That of a load, and of a tool that asks for nothing."""
    tool = Allotment(total_bytes=total_bytes).fit(PLAIN_TOOL)
    return ContainerSpec(tool.memory_bytes, tool.disk_bytes, total_bytes=total_bytes)


DEFAULT_SPEC = ContainerSpec(PLAIN_TOOL.memory_bytes, PLAIN_TOOL.disk_bytes)


def container_config(
    image: str, spec: ContainerSpec, worker_id: str, settings: Settings, info: Mapping[str, Any]
) -> dict[str, Any]:
    cpus = min(settings.cpus, info["NCPU"])
    threads = max(1, round(cpus))
    return {
        "Image": image,
        "Entrypoint": ["python3", "-I", "-B", "-u", "-X", "utf8", "-c", _START],
        "Cmd": [],
        "User": "0:0",  # Only the supervisor stays root, to change user and to clean up.
        "WorkingDir": "/",
        "Hostname": "localhost",  # The one name that resolves.
        # Or numerical libraries would start a thread for each of the host's cores.
        "Env": [f"{library}_THREADS={threads}" for library in ("OMP_NUM", "OPENBLAS_NUM", "POLARS_MAX")],
        "Healthcheck": {"Test": ["NONE"]},  # An image's own check would run as root beside the tool.
        "Labels": {WORKER_LABEL: worker_id},
        # With AutoRemove, these make a container go when its worker's connection does.
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "HostConfig": {
            **(_RELAY_DNS if spec.allowlist else {}),
            **_isolation(spec),
            **_limits(spec, cpus),
            "AutoRemove": True,
            "Init": False,  # The supervisor must be pid 1, whatever the engine's default.
            "LogConfig": {"Type": "none"},  # The stream carries results, which are not for the engine's log.
            "Runtime": settings.runtime or "",
            **({"CgroupnsMode": "private"} if info.get("CgroupVersion") == "2" else {}),
        },
    }


def _isolation(spec: ContainerSpec) -> dict[str, Any]:
    return {
        "NetworkMode": "none",
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "CapAdd": ["SETUID", "SETGID", "CHOWN", "DAC_OVERRIDE", "FOWNER"]
        + (["NET_BIND_SERVICE"] if spec.allowlist else []),
        "SecurityOpt": ["no-new-privileges", f"seccomp={seccomp_profile()}"],
        "IpcMode": "private",
        # A closed connection would keep its port into the next call. IPC objects are left to the filter,
        # since a rootless engine may not set their sysctls on most kernels.
        "Sysctls": {"net.ipv4.tcp_max_tw_buckets": "0"},
    }


def _limits(spec: ContainerSpec, cpus: float) -> dict[str, Any]:
    # Root owns each mount, and the sticky bit keeps a tool from setting extended attributes on it.
    writable = {SCRATCH: (spec.disk_bytes, "1777"), SHARED_MEMORY: (SHARED_MEMORY_BYTES, "1777")}
    if spec.has_workspace:
        writable[WORKSPACE] = (spec.disk_bytes, "0700")
    mounts = {
        path: f"exec,size={size},nr_inodes={MAX_FILES},mode={mode}" for path, (size, mode) in writable.items()
    }
    mounts[TOOLSET] = f"exec,size={2 * MAX_BUNDLE_BYTES},mode=0755,uid={TEMPLATE_UID}"
    memory_bytes = min(spec.wanted_bytes, spec.total_bytes or spec.wanted_bytes)
    ulimits = {
        "core": 0,
        "msgqueue": 0,  # A file in /dev/mqueue is a queue, which would outlive its call.
        "nofile": MAX_OPEN_FILES,
        "fsize": max(spec.disk_bytes, MAX_BUNDLE_BYTES),  # tmpfs admits a sparse file of any size.
    }
    return {
        "Tmpfs": mounts,
        "Memory": memory_bytes,
        "MemorySwap": memory_bytes,  # The default would allow as much again in swap.
        "OomScoreAdj": OOM_SCORE,
        "NanoCpus": int(cpus * 1e9),
        "PidsLimit": MAX_PROCESSES,
        "Ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in ulimits.items()],
    }
