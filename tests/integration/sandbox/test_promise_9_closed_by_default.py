"""Promise 9, as far as the sandbox keeps it: its container is open to nothing."""

from tests.integration.sandbox.cell import modes


@modes()
def test_a_sandbox_publishes_no_port_binds_no_path_and_keeps_no_log(cell, engine, mode):
    label = f"toolcell.worker={cell.stack.workers[0].id}"
    containers = engine.containers.list(filters={"label": label}, ignore_removed=True)

    assert containers
    for container in containers:
        host = container.attrs["HostConfig"]
        assert not (container.ports or container.attrs["Mounts"] or host["Privileged"])
        assert host["LogConfig"]["Type"] == "none"
        assert host["MemorySwap"] == host["Memory"] > 0
        assert host["NanoCpus"] == 10**9
        assert (host["Runtime"] == "runsc") == (mode == "gvisor")
