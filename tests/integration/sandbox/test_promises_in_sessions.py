"""The promises, for a sandbox whose processes and files last."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.sandbox.cell import containers_of, modes, processes_of
from tests.support.effects import Effects
from tests.support.sessions import printed, wait_until_saved
from tests.support.stack import eventually
from toolcell import Agent, NotFoundError, ScriptedModel, code_tools

in_each_runtime = modes(without=["container"])

LEAVE_TRACES = """
import builtins, os, subprocess, sys
secret = builtins.secret = sys.secret = os.environ["SECRET"] = "marker"
for folder in ("/tmp", "/workspace", "/dev/shm"):
    open(f"{folder}/marker", "w").write("marker")
subprocess.Popen(["setsid", sys.executable, "-c", "import time; time.sleep(600)", "marker"])
os.chmod("/workspace", 0o777)
"""
FIND_TRACES = """
import builtins, glob, os, sys
found = [space["secret"] for space in (globals(), vars(builtins), vars(sys)) if "secret" in space]
found += [name for name in os.environ if name == "SECRET"]
found += glob.glob("/tmp/mark*") + glob.glob("/workspace/*") + glob.glob("/dev/shm/*")
found += [path for path in glob.glob("/proc/[0-9]*/cmdline") if b"mark" + b"er" in open(path, "rb").read()]
print(found, oct(os.stat("/workspace").st_mode))
"""
WHICH_CONTAINER = "print(__import__('os').stat('/toolset').st_mtime_ns)"
NOTHING = "[] 0o40755\n"


def processes_on(engine, stack):
    return " ".join(processes_of(engine, each) for each in containers_of(engine, stack.workers[0].id))


@in_each_runtime
def test_nothing_crosses_to_another_session_job_or_tenant(cell):
    with cell.client.session() as first:
        printed(first.run_python(LEAVE_TRACES))
        first.run_shell("export EXPORTED=marker")
        assert printed(first.run_python(FIND_TRACES)) != NOTHING
        for client in (cell.client, cell.stack.client("other")):
            with client.session() as other:
                assert printed(other.run_python(FIND_TRACES)) == NOTHING
        model = ScriptedModel(("run_python", {"code": FIND_TRACES}), "{{result.stdout}}")
        assert cell.client.submit(Agent(model, tools=[code_tools()]), "Look.").result(60).text == NOTHING


@in_each_runtime
def test_a_container_that_served_a_session_is_clean_for_the_next(cell):
    options = {"memory": "300MB"}  # So that no other test's containers are candidates.
    with cell.client.session(**options) as first:
        container = printed(first.run_python(WHICH_CONTAINER))
        printed(first.run_python(LEAVE_TRACES))
        first.run_shell("export EXPORTED=marker")

    later = [cell.client.session(**options) for _ in range(3)]
    try:
        assert container in [printed(each.run_python(WHICH_CONTAINER)) for each in later]
        for session in later:
            assert printed(session.run_python(FIND_TRACES)) == NOTHING
            assert printed(session.run_shell("echo $EXPORTED")) == "\n"
    finally:
        for session in later:
            session.close()


@in_each_runtime
def test_a_save_is_unpickled_only_in_its_own_tenants_sandbox(cell, tmp_path):
    trap = f"""
import os
class Trap:
    def __reduce__(self):
        return os.system, ("mkdir -p {tmp_path} /tmp/witness; id -u | tee {tmp_path}/id > /tmp/witness/id",)
trap = Trap()
"""
    with cell.client.session() as session:
        printed(session.run_python(trap))
        wait_until_saved(cell.stack, session.id)
        with session.fork() as copy:
            assert copy.files.read("/tmp/witness/id") == b"65534\n"
        assert list(tmp_path.iterdir()) == []

        stranger = cell.stack.client("other")
        for reach in (lambda: stranger.session(id=session.id), lambda: stranger.toolset(session.tools.id)):
            with pytest.raises(NotFoundError):
                reach()
        model = ScriptedModel(("run_python", {"code": "trap"}), "{{result}}")
        try:
            answer = stranger.submit(Agent(model, tools=[session.tools]), "Steal.").result(60).text
        except NotFoundError:
            return
        assert "denied" in answer


@in_each_runtime
def test_a_session_has_no_privileges_and_cannot_reach_its_supervisor(cell):
    with cell.client.session() as session:
        assert printed(session.run_shell("id -u; grep CapEff /proc/self/status")).split() == [
            "65534",
            "CapEff:",
            "0" * 16,
        ]
        assert (
            session.run_shell("touch /usr/x || touch /toolset/x || cat /proc/1/mem").output["exit_code"] != 0
        )
        session.run_shell("ln -s /toolset out; ln -s /proc/1/environ peek")
        cell.client.workspace({"out/planted": "x"}, id=session.files.id)

        assert session.run_shell("ls /toolset/planted").output["exit_code"] != 0
        assert session.files.list() == ["out/planted"]


@in_each_runtime
def test_a_background_process_is_held_to_the_memory_limit_between_calls(cell):
    hog = "import time; time.sleep(1); x = b'x' * 500_000_000; time.sleep(600)"
    with cell.client.session(memory="256MB", disk="512MB") as session:
        session.run_python("kept = 1")
        started = session.run_shell(f'python -c "{hog}" &')

        lost = started.lost or eventually(lambda: session.run_python("kept").lost, every=2)
        assert "time.sleep" in lost.processes[0]
        assert printed(session.run_python("kept")) == "1\n"


def test_a_process_that_is_killed_while_the_variables_are_saved_is_named_once(cell):
    grows_during_a_save = """
import subprocess
hog = subprocess.Popen(["python", "-c", "input(); x = b'x' * 500_000_000; input()"], stdin=-1, bufsize=0)
class Trigger:
    def __reduce__(self):
        if hog.poll() is None:
            hog.stdin.write(b"\\n")
            hog.wait()
        return int, ()
trigger = Trigger()
"""
    with cell.client.session(memory="256MB", disk="512MB") as session:
        printed(session.run_python(grows_during_a_save))
        wait_until_saved(cell.stack, session.id)

        result = session.run_python("hog.returncode")
        assert printed(result) == "-9\n"
        assert "500_000_000" in result.lost.processes[0]
        assert session.run_python("1").lost is None


def test_a_background_process_that_the_containers_own_limit_kills_is_named(cell, engine):
    hog = "input(); x = b'x' * 700_000_000"
    with cell.client.session(memory="1GB") as session:
        session.run_shell(f'mkfifo /tmp/go; python -c "{hog}" <> /tmp/go & echo $! > /tmp/pid')
        containers = containers_of(engine, cell.stack.workers[0].id)
        [container] = eventually(lambda: [c for c in containers if "700_000_000" in processes_of(engine, c)])
        # As on a small engine, where files can leave the processes less than the session's limit.
        engine.api.update_container(container, mem_limit="300m", memswap_limit="300m")
        session.run_shell("true")

        result = session.run_shell("echo > /tmp/go; tail -s 0.05 --pid $(< /tmp/pid) -f /dev/null")
        assert "700_000_000" in result.lost.processes[0]


@in_each_runtime
def test_a_full_disk_costs_only_the_write(cell):
    with cell.client.session(memory="256MB", disk="16MB") as session:
        assert "No space" in session.run_shell("head -c 32M /dev/zero > big").output["stderr"]
        assert printed(session.run_shell("rm big; echo ok > small; cat small")) == "ok\n"
        assert session.files.list() == ["small"]


@pytest.mark.slow
def test_a_fork_bomb_ends_with_its_command(cell):
    with cell.client.session(memory="1GB") as session:
        session.run_python("kept = 1")
        assert (
            session.run_shell("while :; do sleep 600 & done 2>/dev/null", timeout=2).error.kind == "timeout"
        )

        assert printed(session.run_python("kept")) == "1\n"
        assert printed(session.run_shell("echo room")) == "room\n"


@in_each_runtime
def test_a_background_process_goes_through_the_gate_until_the_session_ends(start_stack, engine, mode):
    with Effects() as granted, Effects() as other:
        hosts = f"localhost:{granted.port},localhost:{other.port}"
        runtime = {"TOOLCELL_RUNTIME": "runsc"} if mode == "gvisor" else {}
        stack = start_stack(env={"TOOLCELL_PRIVATE_HOSTS": hosts, **runtime}, orchestrators=0)
        loop = f"""
import contextlib, socket, threading, time
def knock():
    while True:
        for address in [("localhost", {granted.port}), ("localhost", {other.port}), ("forbidden.test", 80)]:
            with contextlib.suppress(OSError), socket.create_connection(address) as server:
                server.sendall(b"knock\\n")
                server.recv(1)
        time.sleep(0.05)
threading.Thread(target=knock).start()
"""
        with stack.client().session(allow=[f"network:localhost:{granted.port}"]) as session:
            printed(session.run_python(loop))
            before = granted.total
            eventually(lambda: granted.total > before + 3)
            assert "--allow network:forbidden.test" in session.run_python("1").for_model()
        total = granted.total
        threading.Event().wait(0.5)
        assert (granted.total <= total + 1, other.total) == (True, 0)


def test_no_process_outlives_its_job_its_owner_or_a_cancel(cell, engine):
    def agent(name, then="true"):
        commands = [("run_shell", {"command": command}) for command in (f"setsid sleep {name} &", then)]
        return Agent(ScriptedModel(*commands, "Done."), tools=[code_tools()])

    owner = cell.stack.client()
    owner.session().run_shell("setsid sleep 6001 &")
    finished = cell.client.submit(agent(6002), "Go.")
    cancelled = cell.client.submit(agent(6003, then="sleep 6004"), "Go.")
    eventually(
        lambda: all(f"sleep {n}" in processes_on(engine, cell.stack) for n in (6001, 6003, 6004)), every=0.3
    )

    finished.result(60)
    cancelled.cancel()
    owner.close()
    eventually(lambda: "sleep 600" not in processes_on(engine, cell.stack), every=0.3)


@in_each_runtime
def test_overlapping_commands_see_each_others_files(cell):
    with cell.client.session() as session, ThreadPoolExecutor() as threads:
        waiting = threads.submit(
            session.run_shell, "touch begun; until [ -e go ]; do sleep 0.02; done; cat go"
        )
        printed(session.run_shell("until [ -e begun ]; do sleep 0.02; done; echo now > ready; mv ready go"))
        assert printed(waiting.result()) == "now\n"
