"""A fault of the infrastructure is never reported as the tool's, and is logged with its cause."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from docker.errors import APIError

from tests.integration.sandbox.cell import containers_of, processes_of
from tests.integration.sandbox.engine_proxy import EngineProxy
from tests.support.engine import PrivateEngine
from tests.support.sessions import wait_until_saved
from tests.support.stack import eventually
from tests.support.wheels import Index
from toolcell import Agent, ScriptedModel
from toolcell_runner.supervisor.link import SILENCE_SECONDS
from toolcell_workers.engine.connection import base_image_name
from toolcell_workers.retries import RERUNS_AFTER_START

pytestmark = pytest.mark.slow

SERVER = Path(__file__).parents[1] / "interop" / "notebook_server.py"
TOOLS = """
import os, socket, subprocess, time
from pathlib import Path
from toolcell import Permissions, ToolContext, ToolFailure, tool

NETWORK = ["localhost:PORT"]


def wait_for_the_test():
    subprocess.run(["sleep", "777"])


@tool
def harmless(ctx: ToolContext, waits: int = 1) -> int:
    if ctx.attempt <= waits:
        wait_for_the_test()
    return ctx.attempt


@tool(retries=1)
def flaky(ctx: ToolContext) -> int:
    if ctx.attempt == 1:
        wait_for_the_test()
    if ctx.attempt == 2:
        raise ToolFailure("busy", "Try later.", retryable=True)
    return ctx.attempt


@tool(timeout=5)
def chatty() -> str:
    wait_for_the_test()
    print("nearly there")
    time.sleep(0.5)
    return "done"


@tool(timeout=5, permissions=Permissions(network=NETWORK))
def post(hangs: bool = False) -> str:
    wait_for_the_test()
    with socket.create_connection(("localhost", PORT)) as server:
        server.sendall(b"posted\\n")
        server.recv(1)
    time.sleep(600 * hangs)
    return "done"


@tool(retries=2, permissions=Permissions(destructive=True))
def destroy() -> None:
    wait_for_the_test()


@tool(permissions=Permissions(filesystem=True, destructive=True))
def write(size: int) -> str:
    wait_for_the_test()
    Path("new").write_bytes(os.urandom(size))
    return "written"


@tool(permissions=Permissions(filesystem="read"))
def read() -> str:
    return Path("old").read_text()
"""


@pytest.fixture(scope="module")
def proxy(engine, tmp_path_factory):
    path = engine.api.get_adapter(engine.api.base_url).socket_path
    with EngineProxy(tmp_path_factory.mktemp("e") / "docker", path) as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def fleet(proxy, start_module_stack, effects, tmp_path_factory):
    env = {
        "DOCKER_HOST": f"unix://{proxy.server_address}",
        "TOOLCELL_STORE": str(tmp_path_factory.mktemp("store") / "files"),
        "TOOLCELL_LEASE_SECONDS": "3",
    }
    return start_module_stack(env=effects.env | env)


@pytest.fixture(scope="module")
def loaded(client, effects, tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    path.write_text(TOOLS.replace("PORT", str(effects.port)))
    return client.load(path, allow=[f"network:localhost:{effects.port}"])


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


class Scene:
    def __init__(self, engine, fleet):
        self.engine, self.fleet, self.worker = engine, fleet, fleet.workers[0]
        self._log_start = len(self.worker.log.read_text())

    @property
    def log(self):
        return self.worker.log.read_text()[self._log_start :]

    def waiting_container(self, but=(), process="sleep 777"):
        def find():
            containers = containers_of(self.engine, self.worker.id) - set(but)
            return next((each for each in containers if process in processes_of(self.engine, each)), None)

        return eventually(find)

    def release(self, container):
        wake = 'for p in /proc/[0-9]*; do [ "$(cat $p/comm)" = sleep ] && kill ${p#/proc/}; done'
        with suppress(APIError):  # The call has ended, and the shell with it.
            self.engine.api.exec_start(
                self.engine.api.exec_create(container, ["sh", "-c", wake], user="65534")
            )

    @contextmanager
    def without_store(self):
        folder = Path(self.fleet.env["TOOLCELL_STORE"])
        folder.mkdir(exist_ok=True)
        moved = folder.rename(folder.with_name("moved"))
        folder.touch()
        try:
            yield
        finally:
            folder.unlink()
            moved.rename(folder)


@pytest.fixture
def scene(engine, fleet, tools):
    return Scene(engine, fleet)


@contextmanager
def frozen(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("removed", "killed or removed from outside"),
        ("cut", "The sandbox ended"),
        pytest.param("restart", "Docker stopped answering", marks=pytest.mark.slow),
    ],
)
def test_a_harmless_call_with_no_retries_runs_again(scene, tools, proxy, engine, threads, fault, cause):
    call = threads.submit(tools.call, "harmless")
    container = scene.waiting_container()
    if fault == "removed":
        engine.api.remove_container(container, force=True)
    else:
        proxy.is_away = fault == "restart"
        proxy.cut()
        eventually(lambda: cause in scene.log)
        proxy.is_away = False

    result = call.result(60)
    assert result.ok and result.output > 1, result
    assert cause in scene.log


def test_a_harmless_call_runs_again_after_a_real_engine_restarts(engine, start_stack, tmp_path, threads):
    (tmp_path / "tools.py").write_text(TOOLS.replace("PORT", "1"))
    with PrivateEngine() as private:
        private.copy_image(engine.images.get(base_image_name(engine, None)))
        # A direct call waits for a worker with Docker only as long as a lease lasts.
        stack = start_stack(
            env={"DOCKER_HOST": private.host, "TOOLCELL_LEASE_SECONDS": "60"}, orchestrators=0
        )
        call = threads.submit(stack.client().load(tmp_path / "tools.py").call, "harmless")
        Scene(private.client, stack).waiting_container()
        private.stop()
        private.start()
        result = call.result(60)

    assert result.ok and result.output > 1, result


def test_a_rerun_uses_up_none_of_the_tools_retries(scene, tools, engine, threads):
    call = threads.submit(tools.call, "flaky")
    engine.api.kill(scene.waiting_container())

    assert call.result(60).output == 3


def test_reruns_come_to_an_end(scene, tools, engine, threads):
    call, killed = threads.submit(tools.call, "harmless", {"waits": 100}), []
    for _ in range(1 + RERUNS_AFTER_START):
        killed.append(scene.waiting_container(but=killed))
        engine.api.kill(killed[-1])

    result = call.result(60)
    assert (result.error.kind, result.error.retryable, result.attempts) == ("unavailable", True, len(killed))


def test_a_call_that_may_have_had_an_effect_is_neither_blamed_nor_run_again(scene, tools, engine, threads):
    call = threads.submit(tools.call, "destroy", approved=True)
    engine.api.kill(scene.waiting_container())

    result = call.result(60)
    assert (result.error.kind, result.error.may_have_run, result.attempts) == ("unavailable", True, 1)


def test_a_call_waits_for_room_on_the_engines_disk(scene, tools, client, proxy):
    proxy.faults["create"] = ["refuse"] * 2

    assert tools.call("read", workspace=client.workspace({"old": "kept"})).output == "kept"
    assert "no room" in scene.log


def test_a_tool_that_prints_while_redis_is_paused_gives_its_result(scene, tools, client, fleet):
    job = client.submit(
        Agent(ScriptedModel(("chatty", {}), "{{result}}"), tools=[tools.only("chatty")]), "Go."
    )
    container = scene.waiting_container()
    with frozen(fleet.redis.process):
        scene.release(container)
        time.sleep(15)

    assert job.result(timeout=60).text == "done"
    kinds = [event.type for event in job.events() if event.type.startswith("tool_")]
    assert kinds == ["tool_call", "tool_output", "tool_result"]


@pytest.mark.parametrize("hangs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_wait_for_redis_at_the_gate_is_not_the_tools_but_a_hang_after_it_is(
    scene, tools, fleet, effects, threads, hangs
):
    call = threads.submit(tools.call, "post", {"hangs": hangs})
    container = scene.waiting_container()
    with frozen(fleet.redis.process):
        scene.release(container)
        time.sleep(5)

    result = call.result(60)
    assert (result.error and result.error.kind, effects.total) == ("timeout" if hangs else None, 1)


def test_a_harmless_call_runs_again_after_the_worker_and_redis_were_frozen(
    scene, tools, fleet, engine, threads
):
    call = threads.submit(tools.call, "harmless")
    container = scene.waiting_container()
    with frozen(scene.worker, fleet.redis.process):
        eventually(lambda: container not in containers_of(engine, scene.worker.id), every=0.5)

    assert call.result(60).output == 2
    assert "lost its connection to the worker" in scene.log


def test_a_call_goes_on_after_its_whole_machine_was_paused(scene, tools, fleet, engine, threads):
    call = threads.submit(tools.call, "chatty")
    container = scene.waiting_container()
    engine.api.pause(container)
    with frozen(scene.worker, fleet.redis.process):
        time.sleep(15)
        engine.api.unpause(container)
    scene.release(container)

    result = call.result(60)
    assert (result.output, result.attempts) == ("done", 1)


def test_a_call_waits_for_a_store_that_it_cannot_read(scene, tools, client, threads):
    workspace = client.workspace({"old": "still here"})
    with scene.without_store():
        call = threads.submit(tools.call, "read", workspace=workspace)
        eventually(lambda: "file store" in scene.log)

    assert call.result(60).output == "still here"


@pytest.mark.parametrize(
    ("size", "seconds"), [(10, 0), pytest.param(60_000_000, 2 * SILENCE_SECONDS + 2, marks=pytest.mark.slow)]
)
def test_what_a_tool_wrote_waits_for_the_store(scene, tools, client, threads, size, seconds):
    workspace = client.workspace({})
    call = threads.submit(tools.call, "write", {"size": size}, workspace=workspace, approved=True)
    container = scene.waiting_container()
    with scene.without_store():
        scene.release(container)
        eventually(lambda: "file store" in scene.log)
        time.sleep(seconds)

    result = call.result(60)
    assert (result.output, result.attempts, len(workspace.read("new"))) == ("written", 1, size)


def test_a_sessions_files_and_variables_are_saved_once_the_store_is_back(scene, client, fleet):
    with client.session() as session:
        session.run_python("1")
        with scene.without_store():
            result = session.run_python("x = 5; open('note', 'w').write('kept')")
            eventually(lambda: "could not be saved" in scene.log)
        assert result.ok and "file store failed" in result.for_model()

        wait_until_saved(fleet, session.id)
        assert session.files.read("note") == b"kept"
        with session.fork() as copy:
            assert copy.run_python("print(x)").stdout == "5\n"


def test_a_cell_whose_sandbox_is_removed_is_not_blamed_and_the_next_waits_for_the_store(
    scene, client, fleet, engine, threads
):
    with client.session() as session:
        session.run_python("import os; x = 5")
        wait_until_saved(fleet, session.id)
        cell = threads.submit(session.run_python, "os.system('sleep 777')")
        engine.api.remove_container(scene.waiting_container(), force=True)
        lost = cell.result(60)
        assert (lost.error.kind, lost.error.may_have_run, lost.attempts) == ("unavailable", True, 1)

        with scene.without_store():
            cell = threads.submit(session.run_python, "print(x)")
            eventually(lambda: "file store" in scene.log)
        result = cell.result(60)
        assert result.stdout == "5\n" and "as they were before that call" in result.lost.message


@pytest.mark.parametrize(("in_job", "attempts"), [(True, 1), (False, 1 + RERUNS_AFTER_START)])
def test_an_mcp_server_is_not_blamed_and_runs_again_only_where_it_has_no_state(
    scene, client, engine, threads, in_job, attempts
):
    notebook = client.load_mcp(SERVER)
    eventually(
        lambda: (
            not any(
                SERVER.name in processes_of(engine, each) for each in containers_of(engine, scene.worker.id)
            )
        )
    )

    def call_in_job():
        job = client.submit(Agent(ScriptedModel(("hang", {}), "Done."), tools=[notebook]), "Go.")
        return next(event.result for event in job.events() if event.type == "tool_result")

    call, removed = threads.submit(call_in_job if in_job else partial(notebook.call, "hang")), []
    for _ in range(attempts):
        removed.append(scene.waiting_container(but=removed, process=SERVER.name))
        engine.api.remove_container(removed[-1], force=True)

    result = call.result(60)
    assert (result.error.kind, result.error.retryable, result.attempts) == ("unavailable", True, attempts)


def test_a_load_outlasts_a_short_outage_of_the_package_index(start_stack, tmp_path):
    outage = [503]

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(outage.pop()) if outage and name in self.path else super().do_GET()

    name = f"late{os.urandom(4).hex()}"
    Index(tmp_path / "index").add_wheel(name, {f"{name}.py": ""})
    header = f'# /// script\n# dependencies = ["{name}"]\n# ///\n'
    (tmp_path / "tools.py").write_text(f"{header}from toolcell import tool\n@tool\ndef one(): return 1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "index")) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        env = {"UV_INDEX": f"http://127.0.0.1:{index.server_port}", "UV_HTTP_RETRIES": "0"}
        stack = start_stack(env=env, orchestrators=0)
        result = stack.client().load(tmp_path / "tools.py").call("one")
        index.shutdown()

    assert result.output == 1
    assert "could not fetch the dependencies" in stack.logs()


def test_a_sessions_traffic_stops_while_its_worker_cannot_know_that_it_still_has_it(
    scene, client, fleet, effects
):
    tick = f"curl -s -m 9 -X tick localhost:{effects.port}"
    with client.session(allow=[f"network:localhost:{effects.port}"]) as session:
        session.run_shell(f"while sleep 0.1; do {tick}; done >/dev/null &")
        eventually(lambda: effects.total)
        with frozen(fleet.redis.process):
            time.sleep(3)
            before = effects.total
            time.sleep(2)
            assert effects.total == before
        eventually(lambda: effects.total > before)


def test_a_cell_is_not_charged_for_the_time_that_its_traffic_is_held(scene, client, fleet, effects, threads):
    code = f"import os; os.system('sleep 777; curl -s localhost:{effects.port}')"
    with client.session(allow=[f"network:localhost:{effects.port}"]) as session:
        cell = threads.submit(session.run_python, code, timeout=8)
        container = scene.waiting_container()
        with frozen(fleet.redis.process):
            time.sleep(2)
            scene.release(container)
            time.sleep(8)

        assert (cell.result(60).error, effects.total) == (None, 1)
