"""What a session keeps when a cell, its sandbox or its worker goes wrong, and what it admits to."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.sandbox.cell import containers_of, processes_of
from tests.support.sessions import is_awake, printed, wait_until_saved
from tests.support.stack import eventually
from toolcell import Agent, AsyncClient, NotFoundError, ScriptedModel, ToolcellError, code_tools
from toolcell_runtime.ledger.script import key

FURNISH = """
import os
rows = alias = [1, 2]
def total(): return sum(rows)
open("/tmp/note", "w").write("kept")
os.chmod("/tmp/note", 0o640)
os.symlink("/tmp/note", "link")
"""
INSPECT = (
    "alias.append(3); rows = [*rows, 4]; print(total(), open('link').read(), oct(os.stat('link').st_mode))"
)
INTACT = "10 kept 0o100640\n"
SLOW_TO_SAVE = """
import time
class Slow:
    def __reduce__(self):
        open("/tmp/saving", "w")
        time.sleep(600)
slow = Slow()
"""
STUCK_IN_C = "sum(range(10**12))"


@pytest.fixture
def session(client):
    with client.session(memory="256MB") as session:
        printed(session.run_python(FURNISH))
        yield session


@pytest.fixture(scope="module")
def frail(start_module_stack):
    """Its workers may be killed, and soon put an idle session away."""
    env = {"LEASE_SECONDS": "2", "SESSION_IDLE_SECONDS": "2", "IDLE_SECONDS": "4"}
    env |= {
        "TENANTS__SMALL": '{"sessions": 1, "session_size": "1MB"}',
        "TENANTS__BRIEF__SESSION_SECONDS": "600",
    }
    return start_module_stack(env={f"TOOLCELL_{name}": value for name, value in env.items()})


def replace_worker(stack, number=signal.SIGKILL):
    [old] = stack.workers
    stack.start_role("worker")
    old.send_signal(number)
    old.wait()


def test_a_timeout_costs_only_the_cell_and_shows_what_it_printed(session):
    result = session.run_python("before = 1; print('so far')\nwhile True: pass", timeout=0.5)

    assert (result.error.kind, result.lost) == ("timeout", None)
    assert "so far" in result.for_model()
    assert printed(session.run_python(f"{INSPECT}; before")) == f"{INTACT}1\n"


def test_a_cancel_costs_only_the_cell_which_has_stopped_before_the_next_call(stack, session):
    stubborn = """
import time
try:
    print("running")
    time.sleep(600)
finally:
    time.sleep(0.5)
    open("f", "w").write("cell")
"""

    async def cancel_and_go_on():
        async with AsyncClient(settings=stack.settings()) as client:
            same, running = await client.session(id=session.id), asyncio.Event()
            task = asyncio.create_task(same.run_python(stubborn, on_output=lambda _: running.set()))
            await running.wait()
            task.cancel()
            await asyncio.wait([task])
            await same.tools.call("write_file", {"path": "f", "content": "later call"})

    asyncio.run(cancel_and_go_on())
    assert printed(session.run_python(INSPECT)) == INTACT
    assert session.files.read("f") == b"later call"


@pytest.mark.parametrize("code", ["b'x' * 10**10", "heap = []\nwhile True: heap.append(b'x' * 10**6)"])
def test_running_out_of_memory_costs_only_the_cell(session, code):
    result = session.run_python(code)

    assert (result.error.kind, result.lost) == ("out_of_memory", None)
    assert printed(session.run_python(f"heap = None; {INSPECT}")) == INTACT


def test_a_command_that_takes_too_much_memory_is_killed_and_not_the_kernel(session):
    result = session.run_shell("python -c 'import time; x = b\"x\" * 400_000_000; time.sleep(60)'")

    assert result.output["exit_code"] == 137
    assert "time.sleep" in result.lost.processes[0]
    assert printed(session.run_python(INSPECT)) == INTACT


@pytest.mark.parametrize(("code", "kind"), [(STUCK_IN_C, "timeout"), ("os.abort()", "crashed")])
@pytest.mark.slow
def test_a_kernel_that_has_to_be_killed_gets_its_variables_back(session, code, kind):
    session.run_python("__import__('time').sleep(1)")  # This much work is worth a save before the next cell.
    result = session.run_python(f"rows.clear(); {code}", timeout=0.5)

    assert (result.error.kind, result.lost.variables) == (kind, ())
    assert "as they were before that cell" in result.for_model()
    assert printed(session.run_python(INSPECT)) == INTACT


def test_a_crash_in_a_models_reply_does_not_cost_what_the_call_before_it_made(client):
    calls = [("run_python", {"code": code}) for code in ("import os; kept = 7", "os.abort()", "kept")]
    agent = Agent(ScriptedModel(calls, "{{result.stdout}}"), tools=[code_tools()])

    assert client.submit(agent, "Go.").result(60).text == "7\n"


def test_variables_that_were_not_saved_in_time_are_named_and_never_restored_stale(stack, session):
    wait_until_saved(stack, session.id)
    session.run_python(f"rows = 'newer'\n{SLOW_TO_SAVE}")
    result = session.run_python("os.abort()")

    assert {"rows", "alias", "total"} <= set(result.lost.variables)
    assert "NameError" in session.run_python("rows").output["stderr"]


def test_pkill_python_spares_the_session(session):
    session.run_shell("python -c 'import time; time.sleep(600)' &")
    assert printed(session.run_shell("sleep 0.2; pkill -9 python; echo $?")) == "0\n"

    assert (result := session.run_python(INSPECT)).lost is None
    assert printed(result) == INTACT


def test_a_kernel_killed_between_cells_comes_back(stack, session):
    wait_until_saved(stack, session.id)
    session.run_shell("kill -9 -1")

    result = session.run_python(INSPECT)
    assert printed(result) == INTACT
    assert "Python was restarted" in result.for_model()


def test_a_fork_is_independent_and_names_what_it_did_not_get(session):
    session.run_python("numbers = (n for n in rows)")
    session.run_shell("sleep 600 &")
    with session.fork() as copy:
        first = copy.run_python(
            f"{INSPECT}; _ = open('/tmp/note', 'w').write('changed'); open('new', 'w').close()"
        )
        assert (printed(first), first.lost.variables, first.lost.processes) == (
            INTACT,
            ("numbers",),
            ("sleep 600",),
        )
        assert copy.run_python("1").lost is None

    assert (
        printed(session.run_python(f"{INSPECT}; next(numbers), os.listdir()")) == f"{INTACT}(1, ['link'])\n"
    )


def test_a_conversation_keeps_its_session_and_each_branch_has_its_own(client):
    def say(code, after=None):
        agent = Agent(
            ScriptedModel(("run_python", {"code": code}), "{{result.stdout}}"), tools=[code_tools()]
        )
        job = client.submit(agent, "Go.", after=after)
        job.result(60)
        return job, [event.result for event in job.history() if event.type == "tool_result"][-1]

    first, _ = say(FURNISH)
    for _ in range(2):
        _, result = say(INSPECT, after=first)
        assert (printed(result), result.lost) == (INTACT, None)
    assert "NameError" in say("rows")[1].output["stderr"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_many_jobs_at_once_each_have_their_own_session_and_the_worker_logs_no_fault(start_stack):
    stack, cells = start_stack(), [("run_python", {"code": code}) for code in ("n = {{prompt}}", "print(n)")]
    agent, client = Agent(ScriptedModel(*cells, "{{result.stdout}}"), tools=[code_tools()]), stack.client()
    jobs = [client.submit(agent, str(number)) for number in range(200)]

    assert [int(job.result(200).text) for job in jobs] == list(range(200))
    assert '"warning"' not in stack.logs()


@pytest.mark.slow
def test_an_idle_session_gives_up_its_sandbox_and_wakes_whole(frail):
    with frail.client().session() as session:
        session.run_python(FURNISH)
        eventually(lambda: not is_awake(frail, session.id))

        assert printed(result := session.run_python(INSPECT)) == INTACT
        assert result.lost is None


@pytest.mark.slow
def test_what_an_idle_session_could_not_keep_is_named_once(frail):
    with frail.client().session() as session:
        session.run_python(f"{FURNISH}import sqlite3; db = sqlite3.connect(':memory:')")
        session.run_shell("mkfifo /tmp/pipe; (sleep 1; echo late > late; exec sleep 600) &")
        eventually(lambda: not is_awake(frail, session.id))
        assert session.files.read("late") == b"late\n"

        lost = (result := session.run_python(INSPECT)).lost
        assert printed(result) == INTACT
        assert (lost.variables, lost.processes, lost.files) == (("db",), ("sleep 600",), ("/tmp/pipe",))
        eventually(lambda: not is_awake(frail, session.id))
        assert session.run_python("1").lost is None


def test_a_session_survives_a_drain_at_once_and_a_kill_once_it_is_saved(frail):
    with frail.client().session() as session:
        session.run_python(FURNISH)
        replace_worker(frail, signal.SIGTERM)
        assert session.run_python("later = 5").lost is None
        wait_until_saved(frail, session.id)
        replace_worker(frail)

        result = session.run_python(f"{INSPECT}; later")
        assert (printed(result), result.lost) == (f"{INTACT}5\n", None)


@pytest.mark.parametrize("victim", ["worker", "container"])
@pytest.mark.slow
def test_a_call_that_is_lost_does_not_run_again_and_the_next_result_says_so(frail, engine, victim):
    def strike(_):
        if victim == "worker":
            return replace_worker(frail)
        for container in containers_of(engine, frail.workers[0].id):
            if "sleep 777" in processes_of(engine, container):
                engine.api.remove_container(container, force=True)
        return None

    with frail.client().session() as session:
        session.run_python(f"{FURNISH}os.system('sleep 777 &')")
        wait_until_saved(frail, session.id)
        error = session.run_python("rows.clear(); print(end='.')\nwhile True: pass", on_output=strike).error
        assert (error.kind, error.may_have_run) == (
            "outcome_unknown" if victim == "worker" else "unavailable",
            True,
        )

        result = session.run_python(INSPECT)
        assert printed(result) == INTACT
        assert "as they were before that call" in result.lost.message


def test_a_session_is_saved_while_a_command_runs(stack, session):
    with ThreadPoolExecutor() as threads:
        threads.submit(session.run_shell, "touch begun; until [ -e end ]; do sleep 0.05; done")
        session.run_python("while not os.path.exists('begun'): pass")
        try:
            wait_until_saved(stack, session.id)
        finally:
            session.run_shell("touch end")


@pytest.mark.slow
def test_a_session_that_was_not_saved_in_time_names_all_that_it_lost(frail):
    with frail.client().session() as session:
        session.run_python(FURNISH + SLOW_TO_SAVE)
        session.run_shell("echo kept > note; sleep 600 & sleep 0.3")
        replace_worker(frail)

        lost = (result := session.run_python("import os; print(os.listdir(), 'rows' in globals())")).lost
        assert printed(result) == "['note'] False\n"
        assert ("rows" in lost.variables, lost.processes, lost.files) == (
            True,
            ("sleep 600",),
            ("/tmp", "/workspace/link"),
        )


def test_closing_does_not_wait_for_a_save(session):
    session.run_python(SLOW_TO_SAVE)
    eventually(lambda: session.run_shell("test -e /tmp/saving").output["exit_code"] == 0, every=1)

    session.close()


@pytest.mark.slow
def test_a_tenants_sessions_are_limited_in_number_and_in_saved_size(frail):
    client = frail.client("small")
    with client.session() as session:
        with pytest.raises(ToolcellError, match="already has 1 open sessions"):
            client.session()
        session.run_python("import os; large = os.urandom(2_000_000)")
        wait_until_saved(frail, session.id)
        assert "too large to be saved" in session.run_shell("true").for_model()
        with pytest.raises(ToolcellError, match="Only 1 MB"):
            session.fork()
        eventually(lambda: not is_awake(frail, session.id))
        assert "large" in session.run_python("1").lost.variables
    client.session().close()


@pytest.mark.slow
def test_a_session_ends_with_its_life_and_leaves_its_files(frail):
    session = frail.client("brief").session()
    session.run_shell("echo kept > note; sleep 600 &")
    ledger, entry = frail.redis.connection, f"session {session.id}"
    assert 500 < ledger.zscore(key("expires"), entry) / 1000 - ledger.time()[0] <= 601

    result = session.run_shell("echo; sleep 600", on_output=lambda _: ledger.zadd(key("expires"), {entry: 0}))
    assert result.error.kind == "cancelled"

    with pytest.raises(NotFoundError, match="end of its life"):
        session.run_python("1")
    assert session.files.read("note") == b"kept\n"


def test_a_login_shell_finds_the_packages_programs_and_var_tmp_is_saved(session):
    assert printed(session.run_shell(["bash", "-lc", "echo kept > /var/tmp/a; command -v pip"])).startswith(
        "/opt/"
    )
    with session.fork() as copy:
        assert copy.files.read("/var/tmp/a") == b"kept\n"


@pytest.mark.slow
def test_only_a_few_of_the_containers_that_sessions_leave_are_kept_warm(start_stack, engine):
    stack, enough = start_stack(orchestrators=0), 2 * os.cpu_count()
    with stack.client() as client:
        sessions = [client.session() for _ in range(enough + 3)]
        for session in sessions:
            session.close()

    # One more described the toolset, and one may be on standby for the next.
    eventually(lambda: len(containers_of(engine, stack.workers[0].id)) <= enough + 2, 20, every=0.3)
