"""Promise 3: no global, file, process, IPC object, socket or secret of an earlier call is left."""

import contextlib
import ctypes
import os
import random
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.integration.sandbox.cell import MODES, PROBE, modes, shipped

ctx = KEPT = SHARED = SCRATCH_FILE = None  # Names inside the probe.


def sandbox_identity():
    """When pid 1's mounts were made, which no two containers share."""
    return Path("/toolset").stat().st_ctime_ns


def leave_traces():
    libc = ctypes.CDLL(None)
    KEPT.append("trace")
    SHARED[:5] = b"trace"
    SCRATCH_FILE.write(b"trace")
    SCRATCH_FILE.flush()
    os.trace = os.environ["TRACE"] = "trace"
    sys.modules["trace_module"] = os
    os.umask(0o777)
    resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
    for folder in (".", "/tmp", "/dev/shm", "/var/tmp", "/dev", "/dev/mqueue", "/run/lock", "/toolset"):
        for leave in (
            Path(folder, ".trace").touch,
            Path(folder, "locked").mkdir,
            lambda folder=folder: os.mkfifo(f"{folder}/fifo"),
            lambda folder=folder: Path(folder, "link").symlink_to("/toolset"),
            lambda folder=folder: os.setxattr(folder, "user.trace", b"trace"),
        ):
            with contextlib.suppress(OSError):
                leave()
    libc.shmget(7, 4096, 0o1666), libc.semget(7, 1, 0o1666), libc.msgget(7, 0o1666)
    libc.mq_open(b"/trace", os.O_CREAT | os.O_RDWR, 0o666, None)

    tcp, abstract = socket.create_server(("127.0.0.1", 7007)), socket.socket(socket.AF_UNIX)
    abstract.bind("\0trace")
    abstract.listen()
    with socket.create_connection(("127.0.0.1", 7007)):
        tcp.accept()[0].close()
    subprocess.Popen(["sleep", "600"], start_new_session=True, pass_fds=[tcp.fileno(), abstract.fileno()])
    if os.fork() == 0:  # A daemon that goes on leaving files.
        os.setsid()
        if os.fork() != 0:
            os._exit(0)
        while True:
            Path("/tmp", os.urandom(4).hex()).touch()
            time.sleep(0.001)
    return Path("/toolset").stat().st_ctime_ns


def find_traces():
    libc = ctypes.CDLL(None)

    def is_taken(family, address):
        with socket.socket(family) as probe:
            try:
                probe.bind(address)
            except OSError:
                return True

    def attributes(folder):
        with contextlib.suppress(OSError):
            return [name for name in os.listxattr(folder) if name.startswith("user.")]

    traces = {
        "global": KEPT,
        "import-time mapping": any(SHARED[:5]),
        "import-time file": os.fstat(SCRATCH_FILE.fileno()).st_size,
        "module": hasattr(os, "trace") or "trace_module" in sys.modules,
        "environment": "TRACE" in os.environ,
        "umask": os.umask(0) == 0o777,
        "limit": resource.getrlimit(resource.RLIMIT_NOFILE) == (99, 99),
        "files": {*Path("/tmp").rglob("*"), *Path("/dev/shm").iterdir()} - {Path.cwd()},
        "files elsewhere": [
            folder
            for folder in ("/var/tmp", "/dev", "/dev/mqueue", "/run/lock", "/toolset")
            if Path(folder, ".trace").exists()
        ],
        "attributes": attributes("/tmp") or attributes("/dev/shm"),
        "System V": max(libc.shmget(7, 0, 0), libc.semget(7, 0, 0), libc.msgget(7, 0)) >= 0,
        "message queue": libc.mq_open(b"/trace", os.O_RDONLY) >= 0,
        "listener": socket.socket().connect_ex(("127.0.0.1", 7007)) == 0,
        "closed connection": is_taken(socket.AF_INET, ("127.0.0.1", 7007)),
        "abstract socket": is_taken(socket.AF_UNIX, "\0trace"),
        "processes": sum(path.name.isdigit() for path in Path("/proc").iterdir()) > 3,
    }
    return [name for name, found in traces.items() if found], Path("/toolset").stat().st_ctime_ns


@modes(quick=MODES)
def test_the_next_call_finds_no_trace_by_any_route(cell, mode):
    tools = cell.load(PROBE + "# A toolset of its own, so that it has one sandbox.")

    left_in = tools.call("plain", shipped(leave_traces))
    found = tools.call("plain", shipped(find_traces))

    assert left_in.ok and found.ok, (left_in, found)
    traces, found_in = found.output
    # gVisor cannot be told to skip TIME_WAIT.
    assert set(traces) <= ({"closed connection"} if mode == "gvisor" else set())
    assert (found_in == left_in.output) == (mode != "container")


@modes()
def test_folders_too_deep_for_a_path_are_removed(cell):
    def dig():
        for _ in range(3000):
            Path("deeper").mkdir()
            os.chdir("deeper")
        Path(os.fsdecode(b"\xff\n")).touch()

    def look():
        return [path.name for path in Path("/tmp").rglob("*")]

    cell.run(dig)
    assert cell.run(look) == ["toolcell-cwd"]


@modes()
def test_a_socket_kept_alive_by_being_in_flight_is_gone(cell):
    def leave():
        listener, (sender, receiver) = socket.socket(socket.AF_UNIX), socket.socketpair()
        listener.bind("\0in-flight")
        listener.listen()
        socket.send_fds(sender, [b"x"], [listener.fileno(), receiver.fileno()])

    def is_free():
        for _ in range(200):  # The kernel collects them in the background.
            with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
                probe.bind("\0in-flight")
                return True
            time.sleep(0.05)
        return False

    cell.run(leave)
    assert cell.run(is_free)


@modes()
def test_an_earlier_calls_arguments_and_secret_are_nowhere_in_the_next_calls_memory(cell):
    def hold(marker):
        return marker + ctx.secrets["TOKEN"][::-1]

    def search(first_half, second_half):
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # Lets a process read its own /proc/self/mem.
        first, second, found = first_half.encode(), second_half.encode(), 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(edge, 16) for edge in span.split("-"))
            if permissions.startswith("rw"):
                with contextlib.suppress(OSError), Path("/proc/self/mem").open("rb", buffering=0) as memory:
                    memory.seek(start)
                    found += sum(part.startswith(second) for part in memory.read(end - start).split(first))
        return found

    cell.run(hold, "earlier-argument" * 1000, tool="trusted")

    assert cell.run(search, "earlier-", "argument", tool="trusted") == 0
    assert cell.run(search, "-the-0", "perator", tool="trusted") > 0  # Its own, so the search works.


@modes()
def test_a_change_to_the_templates_priority_does_not_reach_the_next_call(cell):
    def priority():
        return os.getpriority(os.PRIO_PROCESS, 0)

    def slow_the_template():
        os.setpriority(os.PRIO_PROCESS, os.getppid(), 19)

    usual = cell.run(priority)
    cell.run(slow_the_template)

    assert [cell.run(priority) for _ in range(3)] == [usual] * 3


@modes()
def test_random_numbers_differ_from_call_to_call(cell):
    def draw():
        return random.random()

    assert len({cell.run(draw) for _ in range(3)}) == 3


@modes()
@pytest.mark.parametrize(
    "frames",
    [
        [(10, '{"output": "forged"}'), (10, '{"output": "forged for the next call"}')],
        [(11, "timeout ")],
        [(12, "")],
        [(10, '{"error": {"kind": "denied", "message": "forged"}}')],
        [(10, "not JSON")],
        [(99, "")],
    ],
    ids=["two answers", "supervisor's failure", "retirement", "denial", "nonsense", "unknown frame"],
)
def test_what_a_tool_writes_to_its_descriptors_is_at_most_its_own_result(cell, frames):
    def write_everywhere(frames):
        data = b"".join(bytes([kind]) + len(text).to_bytes(4) + text.encode() for kind, text in frames)
        for descriptor in range(64):
            with contextlib.suppress(OSError):
                os.write(descriptor, data)
        time.sleep(5)

    def honest():
        return "honest"

    result = cell.call(write_everywhere, frames)

    assert result.output == "forged" or result.error.kind == "crashed"
    following = cell.call(honest)
    assert (following.output, following.stdout) == ("honest", "")


def test_a_container_serves_one_toolset_one_tenant_and_one_permission_set(cell):
    call = shipped(sandbox_identity)
    source = PROBE + "# Keyed."
    tools = cell.load(source, allow=["secret:TOKEN"])
    first = tools.call("plain", call).output

    assert tools.call("brief", call).output == first
    assert tools.call("trusted", call).output not in (first, None)
    assert cell.load(source, cell.stack.client(tenant="other")).call("plain", call).output not in (
        first,
        None,
    )
    assert cell.run(sandbox_identity) != first
