import subprocess
import sys
from pathlib import Path

import pytest

from toolcell.stack.redis_daemon import owner_options
from toolcell_proto.errors import UnavailableError
from toolcell_workers.engine.checks import check_info

ABLE_ENGINE = {
    **dict.fromkeys(["MemoryLimit", "CpuCfsQuota", "PidsLimit"], True),
    "SecurityOptions": ["name=seccomp,profile=builtin"],
}
APPARMOR = {"SecurityOptions": ["name=apparmor", "name=seccomp,profile=builtin"]}
ROOTLESS = {"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]}
SNAP = {"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}


@pytest.mark.parametrize("lacking", ABLE_ENGINE)
def test_an_engine_that_lacks_a_protection_is_refused(lacking):
    with pytest.raises(UnavailableError, match="This Docker engine cannot"):
        check_info(ABLE_ENGINE | {lacking: None}, None)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"BuildahVersion": "1.43.0"}, r"^This engine is Podman, [^.]* install Docker [^.]*\.$"),
        (SNAP | APPARMOR, "is a snap, .* docker-ce"),
        ({"OperatingSystem": "Ubuntu Core 24", "DockerRootDir": "/data"} | APPARMOR, "is a snap"),
        (ROOTLESS | {"CpuCfsQuota": False}, "rootless Docker cannot limit CPU time.*Delegate="),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(facts, message):
    with pytest.raises(UnavailableError, match=message):
        check_info(ABLE_ENGINE | facts, None)


@pytest.mark.parametrize("facts", [{}, APPARMOR | {"OperatingSystem": "Ubuntu 24.04 LTS"}, ROOTLESS, SNAP])
def test_an_engine_that_only_resembles_those_is_accepted(facts):
    check_info(ABLE_ENGINE | facts, None)


@pytest.mark.parametrize(
    ("security", "options"),
    [
        ("[name=seccomp,profile=builtin]", ["--user=1000:100", "--volume=/r:/data"]),
        ("[name=seccomp name=rootless name=cgroupns]", ["--user=0:0", "--volume=/r:/data"]),
        ("[name=seccomp name=selinux]", ["--user=1000:100", "--volume=/r:/data:Z"]),
        ("[name=seccomp name=userns]", ["--user=1000:100", "--volume=/r:/data", "--userns=host"]),
    ],
)
def test_redis_in_docker_runs_as_the_owner_of_its_folder(security, options, monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 1000)
    monkeypatch.setattr("os.getgid", lambda: 100)
    assert owner_options(security, Path("/r")) == options


def test_a_container_can_be_started_before_the_slow_libraries_are_imported():
    modules = "toolcell.stack.launch, toolcell_workers.engine.engine"
    imported = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"])

    assert b"docker" in imported.split()
    assert not {b"redis", b"celery", b"asyncio"} & {*imported.split()}
