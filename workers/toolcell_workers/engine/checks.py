"""Whether sandboxes can run on an engine with every protection. A refusal names the cause and the remedy."""

import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from docker import DockerClient
from docker.types import LogConfig

from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.connection import base_image_name, connect_docker, engine_errors
from toolcell_workers.engine.images.base import find_base, find_native_image
from toolcell_workers.engine.options import WORKER_LABEL

# Docker drops a limit that the kernel lacks with only a warning, so these are asked for first.
_LIMITS = {"MemoryLimit": "limit memory", "CpuCfsQuota": "limit CPU time", "PidsLimit": "limit processes"}


def check_engine(docker: DockerClient, settings: Settings) -> Mapping[str, Any]:
    """Returns what `docker info` says."""
    with engine_errors("Docker does not answer"):
        info: Mapping[str, Any] = docker.info()
        check_info(info, settings.runtime)
        if not info.get("SwapLimit"):
            name = base_image_name(docker, settings.base_image)
            if find_native_image(docker, name):  # Otherwise the first sandbox's image is used to look.
                check_no_swap(docker, info, name)
    return info


def check_info(info: Mapping[str, Any], runtime: str | None) -> None:
    security = " ".join(info.get("SecurityOptions") or ())
    if "BuildahVersion" in info:
        raise UnavailableError(
            "This engine is Podman, which refuses a sandbox's system call filter and its limit on files, "
            "so install Docker Engine or Docker Desktop and point DOCKER_HOST at it."
        )
    is_snap = info.get("DockerRootDir", "").startswith("/var/snap/")
    if (is_snap or info.get("OperatingSystem", "").startswith("Ubuntu Core")) and "apparmor" in security:
        raise UnavailableError(
            "This Docker is a snap, whose AppArmor profile lets no program start under `no-new-privileges`, "
            "and toolcell runs no tool without that. Replace it with the package docker.io or docker-ce."
        )
    lacking = [ability for key, ability in _LIMITS.items() if not info.get(key)]
    if lacking and "name=rootless" in security:
        raise UnavailableError(
            f"This rootless Docker cannot {' or '.join(lacking)}, and toolcell runs no tool without that. It "
            "needs cgroup v2, and `Delegate=cpu cpuset io memory pids` in systemd's unit user@.service."
        )
    if "name=seccomp" not in security:
        lacking.append("filter system calls")
    if lacking:
        raise UnavailableError(
            f"This Docker engine cannot {' or '.join(lacking)}, and toolcell runs no tool without that. "
            "The warnings of `docker info` name what the kernel or its cgroups lack."
        )
    if runtime and runtime not in info["Runtimes"]:
        raise UnavailableError(
            f"TOOLCELL_RUNTIME is {runtime}, and the engine has only {', '.join(sorted(info['Runtimes']))}. "
            "Register the runtime in Docker's daemon.json, or unset the variable."
        )


def check_no_swap(docker: DockerClient, info: Mapping[str, Any], image: str) -> None:
    """For an engine that cannot limit swap. Raises UsageError, since trying again would not help."""
    if re.search(rb"^SwapTotal: +0 kB", _read_meminfo(docker, image), re.MULTILINE):
        return
    remedy = (
        "The usual cause is that dockerd runs in the root cgroup: start it in one of its own, as systemd does"
        if info.get("CgroupVersion") == "2"
        else "The kernel does not account for swap: boot it with `swapaccount=1`"
    )
    raise UsageError(
        "Docker's machine has swap, which this engine cannot limit, so a tool could exceed its memory. "
        f"{remedy}. Or turn swap off there, with `swapoff -a`."
    )


def describe_engine(settings: Settings) -> str:
    """For `toolcell doctor`. Raises what a worker would."""
    with closing(connect_docker()) as docker, engine_errors("Docker does not answer"):
        info = check_engine(docker, settings)
        name = base_image_name(docker, settings.base_image)
        base = f"with the base image {name}" if find_base(docker, name) else f"which will pull {name}"
        return f"Engine {info['ServerVersion']} on {info['Architecture']}, {base}."


def _read_meminfo(docker: DockerClient, image: str) -> bytes:
    """From inside a container, since the engine may be in a virtual machine or on another host."""
    return docker.containers.run(
        image,
        entrypoint=["/bin/cat", "/proc/meminfo"],
        runtime="runc",  # gVisor always reports that there is no swap.
        user="65534",
        network_mode="none",
        read_only=True,
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        log_config=LogConfig(type="json-file"),  # The client reads the output from the log.
        labels={WORKER_LABEL: "none"},  # If this worker dies now, another removes the container.
        use_config_proxy=False,
        remove=True,
    )
