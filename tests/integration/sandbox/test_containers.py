"""A worker's containers when the engine misbehaves, and when they are idle."""

import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from tests.integration.sandbox.cell import containers_of
from tests.integration.sandbox.engine_proxy import STEPS, EngineProxy
from tests.support.stack import eventually
from tests.support.wheels import Index
from toolcell_proto.calls import Call
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.messages import MAX_PENDING_REQUESTS
from toolcell_runtime.bundles import pack_files
from toolcell_runtime.ledger.memory import Allotment
from toolcell_runtime.ledger.script import MissingBundleError
from toolcell_runtime.settings import load_settings
from toolcell_workers import unparsed
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine import containers
from toolcell_workers.engine.engine import Engine
from toolcell_workers.engine.options import WORKER_LABEL
from toolcell_workers.executor import Executor
from toolcell_workers.sandbox import call_clock
from toolcell_workers.tasks import Tasks

pytestmark = pytest.mark.slow

SOURCE = """
import os, subprocess
from toolcell import tool

@tool
def where(seconds: float = 0):
    subprocess.run(["sleep", str(seconds)])
    return os.stat("/toolset").st_ctime_ns

@tool
def leave():
    subprocess.Popen(["sleep", "600"])
"""
WHERE = ToolSpec(name="where")


class Worker:
    def __init__(self, engine, **settings):
        self.id, self.bundles, self._engine = f"test-{os.urandom(4).hex()}", {}, engine
        settings = load_settings().model_copy(update=settings)
        self.executor = Executor(
            settings,
            None,
            Engine(settings, self.id),
            Mock(fetch_bundle=lambda _, digest: self.bundles[digest]),
        )

    def call(self, version="", arguments="{}", tool=WHERE, source=SOURCE, services=None, **options):
        toolset, self.bundles[toolset.bundle] = pack_files(
            "t", {"t.py": f"{source}#{version}".encode()}, **options
        )
        call = Call(
            id="c", tenant="t", toolset=toolset, tool=tool, arguments=arguments, trace=TraceContext.new()
        )
        lease = Mock(
            stopped=threading.Event(),
            attempt=1,
            job_id=None,
            memory=Allotment(total_bytes=0),
            large_arguments=b"",
        )
        self.outcome = self.executor.run(call, Attempt(lease), services or {})
        return self.outcome.result

    @property
    def containers(self):
        return containers_of(self._engine, self.id)

    @property
    def started_cold(self):
        return self.outcome.cold_start

    def maintain(self):
        self.executor.maintain(lambda: {self.id})


@pytest.fixture
def start_worker(engine):
    with ExitStack() as stack:

        def start(**settings):
            worker = Worker(engine, **settings)
            stack.enter_context(closing(worker.executor))
            return worker

        yield start


@pytest.fixture
def proxy(engine, monkeypatch):
    if not (path := getattr(getattr(engine.api, "_custom_adapter", None), "socket_path", None)):
        pytest.skip("Docker is not on a Unix socket.")
    with tempfile.TemporaryDirectory() as folder, EngineProxy(f"{folder}/docker", path) as server:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/docker")
        yield server
        server.shutdown()


@pytest.mark.parametrize("step", ["create", "start"])
def test_a_request_that_stalls_is_repeated_without_a_second_container(proxy, start_worker, monkeypatch, step):
    monkeypatch.setattr(containers, "REQUEST_SECONDS", 3)
    worker = start_worker()
    proxy.faults[step] = ["stall"]

    assert worker.call().ok
    assert not proxy.faults[step]
    assert len(worker.containers) == 1


@pytest.mark.parametrize("step", STEPS)
def test_a_refused_step_leaves_no_container_and_the_next_call_works(proxy, start_worker, step):
    worker = start_worker()
    proxy.faults[step] = ["refuse"]

    error = worker.call().error

    assert (error.kind, error.message) == ("unavailable", "Docker could not start a sandbox: no room")
    assert not worker.containers
    assert worker.call().ok


def test_a_bundle_that_cannot_be_unpacked_leaves_no_container(start_worker):
    class Spoilt(dict):
        def __getitem__(self, _):
            return b"not an archive"

    worker = start_worker()
    worker.bundles = Spoilt()

    assert worker.call().error.kind == "crashed"
    eventually(lambda: not worker.containers)


@pytest.mark.parametrize(("fault", "is_told"), [(MissingBundleError, True), (UnavailableError, False)])
def test_another_tenant_is_told_that_its_toolset_has_expired_but_not_the_cause_of_an_outage(
    engine, fault, is_told
):
    toolset, _ = pack_files("t", {"t.py": SOURCE.encode()})
    call = Call(id="c", tenant="other", toolset=toolset, tool=WHERE, arguments="{}", trace=TraceContext.new())
    lease = Mock(
        stopped=threading.Event(),
        attempt=100,  # It has been run again often enough.
        failures=0,
        early_reruns=100,
        session=None,
        queued_ns=0,
        payload=call.model_dump_json,
        memory=Allotment(total_bytes=0),
    )
    lease.finish.return_value = False

    with closing(
        Executor(
            load_settings(),
            None,
            Engine(load_settings()),
            Mock(fetch_bundle=Mock(side_effect=fault("The cause."))),
        )
    ) as executor:
        Tasks(load_settings(), executor, Mock()).run_call(lease)

    assert (lease.finish.call_args.args[0].error.message == "The cause.") == is_told


def test_an_unregistered_runtime_is_an_error_and_not_a_downgrade(start_worker):
    with pytest.raises(UnavailableError, match="TOOLCELL_RUNTIME is absent, and the engine has only"):
        start_worker(runtime="absent")


def test_a_sandbox_killed_while_idle_is_replaced_and_one_killed_in_a_call_is_not_blamed(
    start_worker, engine, monkeypatch
):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 120)  # The engine's clock is behind.
    worker = start_worker()
    worker.call()
    engine.api.kill(*worker.containers)
    eventually(lambda: not worker.containers)

    assert worker.call().ok

    (container,) = worker.containers
    with ThreadPoolExecutor() as threads:
        running = threads.submit(worker.call, arguments='{"seconds": 60}')
        eventually(lambda: "sleep 60" in str(engine.api.top(container)))
        engine.api.kill(container)
        assert running.result(60).error.kind == "unavailable"


def test_what_a_call_left_running_ends_with_no_later_call_to_prompt_it(start_worker, engine):
    worker = start_worker()

    assert worker.call(tool=ToolSpec(name="leave")).ok

    (container,) = worker.containers
    eventually(lambda: "sleep 600" not in str(engine.api.top(container)))


def test_a_dependency_never_reaches_the_supervisor_and_a_backport_hides_nothing(
    start_worker, tmp_path, monkeypatch
):
    end_if_root = "import os; os.getuid() or os._exit(1)\n"
    files = {
        **dict.fromkeys(["eager.pth", "sitecustomize.py", "toolcell_runner/__init__.py"], end_if_root),
        "asyncio.so": "",  # The supervisor imports this module only once it is told of a network.
        **dict.fromkeys(["dataclasses.py", "decimal/__init__.py"], "raise SystemExit"),
    }
    index = Index(tmp_path)
    index.add_wheel("overshadowing", files)
    monkeypatch.setenv("UV_INDEX", index.env["UV_INDEX"])
    source = f'# /// script\n# dependencies = ["overshadowing"]\n# ///\nimport decimal{SOURCE}'

    result = start_worker().call(
        tool=ToolSpec(name="where", permissions=Permissions(network=True)), source=source
    )

    assert result.ok, result


@pytest.mark.parametrize(
    ("fate", "spins", "kind"),
    [("pause", True, "unavailable"), ("stop", False, "unavailable"), ("stop", True, "timeout")],
)
def test_a_call_whose_supervisor_never_answers_ends_and_is_blamed_only_if_it_hogs_the_cpu(
    start_worker, engine, monkeypatch, fate, spins, kind
):
    monkeypatch.setattr(call_clock, "IMPORT_SECONDS", 0)
    monkeypatch.setattr(call_clock, "GRACE_SECONDS", 0)
    worker = start_worker()

    def strike(_):
        (container,) = worker.containers
        engine.api.pause(container) if fate == "pause" else engine.api.kill(container, "STOP")
        return b""

    source = f"""{SOURCE}
import threading
from toolcell_runner.template.channel import ask

@tool
def hang(seconds: float):
    threading.Thread(target=ask, args=["strike", b""]).start()
    while True:
        threading.Event().wait(seconds)
"""
    arguments = json.dumps({"seconds": 0 if spins else 600})
    result = worker.call("", arguments, ToolSpec(name="hang", timeout_seconds=1), source, {"strike": strike})

    assert result.error.kind == kind
    eventually(lambda: not worker.containers)


def test_containers_that_cannot_remove_themselves_are_reaped(start_worker, engine, monkeypatch):
    worker, neighbour = start_worker(), start_worker()
    neighbour.call()
    image = engine.api.inspect_container(*neighbour.containers)["Image"]
    dead = f"{worker.id}-dead"
    for owner in (worker.id, dead):
        engine.api.create_container(image, ["true"], labels={WORKER_LABEL: owner})
    monkeypatch.setattr(containers, "ABANDONED_SECONDS", 0)

    class AllButTheseTwo:  # Other tests share the engine.
        def __contains__(self, worker_id):
            return worker_id not in (dead, neighbour.id)

    worker.executor.maintain(AllButTheseTwo)

    assert not worker.containers and not containers_of(engine, dead)
    assert neighbour.call().ok and not neighbour.started_cold


def test_the_pool_keeps_to_its_memory_and_reclaims_idle_sandboxes(start_worker):
    worker = start_worker(pool_memory=120 * MB, idle_seconds=0.001)
    for version in range(4):
        worker.call(version)

    held = sum(worker.executor.sandboxes.count_by_toolset().values())
    assert 1 <= held < 4
    eventually(lambda: len(worker.containers) == held)
    assert worker.call(3).ok and not worker.started_cold

    time.sleep(0.001)
    worker.maintain()
    assert worker.executor.sandboxes.count_by_toolset() == {}
    eventually(lambda: not worker.containers)


def test_a_new_toolset_moves_into_a_container_that_was_started_ahead(start_worker):
    worker = start_worker()
    first = worker.call("first").output
    worker.maintain()
    before = worker.containers

    assert worker.call("edited").output not in (first, None)
    assert worker.containers == before and len(before) == 2


def test_container_isolation_uses_each_once_and_has_the_next_ready(start_worker):
    worker = start_worker()
    first = worker.call(isolation="container").output
    eventually(lambda: sum(worker.executor.sandboxes.count_by_toolset().values()) == 2)

    assert worker.call(isolation="container").output not in (first, None)
    assert not worker.started_cold

    worker.executor.close()
    assert not worker.containers


def test_housekeeping_that_the_workers_end_cuts_short_is_no_warning(start_worker, monkeypatch, caplog):
    executor = start_worker().executor
    monkeypatch.setattr(executor.sandboxes, "maintain", Mock(side_effect=UnavailableError("Refused.")))
    executor.maintain(set)
    executor.close()
    executor.maintain(set)

    assert caplog.text.count("Housekeeping failed") == 1


ASKING = """
import os, threading, time
from concurrent.futures import ThreadPoolExecutor
from toolcell import tool
from toolcell_runner.template.channel import RequestError, ask

calls = []

def attempt(service, text):
    try:
        return ask(service, text.encode()).decode()
    except RequestError as error:
        return f"refused: {error}"

AT_IMPORT = attempt("shout", "")

@tool
def where(service: str = "shout", texts: list[str] = [], repeat: int = 1):
    calls.append(service)
    with ThreadPoolExecutor(100) as threads:
        replies = list(threads.map(lambda text: attempt(service, text * repeat), texts))
    return {"replies": replies, "calls": len(calls), "at_import": AT_IMPORT}

@tool
def leave():
    threading.Thread(target=attempt, args=["slow", ""], daemon=True).start()
    return attempt("wait", "")
"""


def ask(worker, services=None, **arguments):
    return worker.call(arguments=json.dumps(arguments), source=ASKING, services=services)


def test_threads_in_a_sandbox_ask_the_worker_at_once_and_each_gets_its_own_reply(start_worker):
    together = threading.Barrier(MAX_PENDING_REQUESTS, timeout=60)

    def shout(body):
        together.wait()
        return body.upper()

    texts = [f"é{number}x" for number in range(2 * MAX_PENDING_REQUESTS)]
    result = ask(start_worker(), {"shout": shout}, texts=texts, repeat=10_000)
    output = unparsed.parsed(result.output)

    assert result.ok, result
    assert output["replies"] == [text.replace("x", "X") * 10_000 for text in texts]
    assert "only while its call is running" in output["at_import"]


def test_a_request_that_cannot_be_served_is_refused_with_the_reason(start_worker):
    def fussy(body):
        raise UsageError("Not today.") if body else KeyError("the worker's own business")

    worker = start_worker()

    assert ask(worker, texts=["a"]).output["replies"] == [
        "refused: The worker offers this call no service named 'shout'."
    ]
    assert ask(worker, {"shout": fussy}, texts=["a", ""]).output["replies"] == [
        "refused: Not today.",
        "refused: The worker failed to serve the request. Its log has the cause.",
    ]
    assert ask(worker, {"shout": bytes.upper}, texts=["a"], repeat=17 * MB).output["replies"] == [
        "refused: A request may be at most 16 MB."
    ]
    assert not worker.started_cold


def test_the_wait_for_a_reply_does_not_count_against_the_timeout(start_worker):
    def slow(body):
        time.sleep(2.5)
        return body

    tool = ToolSpec(name="where", timeout_seconds=2)
    result = start_worker().call("", '{"texts": ["a"]}', tool, ASKING, {"shout": slow})

    assert result.ok, result


def test_a_late_reply_never_reaches_the_next_call(start_worker):
    asked, release, slow_threads = threading.Event(), threading.Event(), []

    def slow(_):
        slow_threads.append(threading.current_thread())
        asked.set()
        release.wait(60)
        return b"another job's"

    def shout(body):
        release.set()
        slow_threads[0].join(60)
        return body

    worker, services = start_worker(), {"slow": slow, "wait": lambda _: b"%d" % asked.wait(60)}
    assert worker.call(tool=ToolSpec(name="leave"), source=ASKING, services=services).output == "1"

    # In each child the ids start again, so one of these has the id of the slow request.
    assert ask(worker, {"shout": shout}, texts=["a", "b"]).output["replies"] == ["a", "b"]
    assert not worker.started_cold
