"""Promise 4: time, memory, CPU, processes, disk and output."""

import errno
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.integration.sandbox.cell import MODES, PROBE, Cell, containers_of, modes, shipped
from tests.support.stack import eventually
from toolcell import Agent, LoadError, ScriptedModel, ToolFailure
from toolcell_proto.limits import MAX_PRINT_BYTES, MAX_RESULT_BYTES, MB
from toolcell_workers.engine.options import MAX_FILES, MAX_PROCESSES


def sleep_silently():
    subprocess.run(["sleep", "9999"])


def ignore_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        pass


def stop_itself():
    os.kill(os.getpid(), signal.SIGSTOP)


@modes()
@pytest.mark.parametrize("hang", [sleep_silently, ignore_signals, stop_itself])
def test_a_tool_that_never_ends_times_out_and_leaves_no_process(cell, hang):
    error = cell.call(hang, tool="brief").error

    assert error.kind == "timeout"
    assert "1 s" in error.message
    cell.assert_next_call_works_alone()


@modes(quick=["process", "gvisor"])
def test_a_timeout_keeps_the_prints_and_frees_a_grandchilds_port(cell, mode):
    def serve_from_a_grandchild():
        print("serving", end="")
        server = socket.create_server(("127.0.0.1", 7007))
        subprocess.run(
            "sleep 9999 & sleep 9999", shell=True, start_new_session=True, pass_fds=[server.fileno()]
        )

    def take_the_port():
        socket.create_server(("127.0.0.1", 7007)).close()
        return Path("/toolset").stat().st_ctime_ns

    tools = cell.load(PROBE + "# A toolset of its own, so that it has one sandbox.")
    sandbox = tools.call("plain", shipped(take_the_port)).output

    result = tools.call("brief", shipped(serve_from_a_grandchild))

    assert (result.error.kind, result.stdout) == ("timeout", "serving")
    following = tools.call("plain", shipped(take_the_port))
    assert following.ok and (following.output == sandbox) == (mode != "container")


@modes()
@pytest.mark.slow
def test_a_file_that_hangs_when_imported_for_a_call_times_out(cell):
    tools = cell.load("""
        import os, time
        from toolcell import tool

        if os.statvfs("/tmp").f_blocks < 10_000:  # In the tool's sandbox, and not where it is described.
            time.sleep(9999)

        @tool(timeout=0.1, disk="1MB")
        def never(): ...
    """)

    error = tools.call("never").error

    assert error.kind == "timeout"
    assert "import" in error.message


@modes()
def test_input_is_closed_so_a_prompt_fails_at_once(cell):
    def ask():
        return input("Continue? ")

    assert "EOFError" in cell.call(ask).error.message


def allocate():
    return len(b"x" * (400 * 1024 * 1024))


def allocate_in_several_processes():
    holder = [sys.executable, "-c", "import time; held = b'x' * 60_000_000; time.sleep(20)"]
    for process in [subprocess.Popen(holder) for _ in range(3)]:
        process.wait()


def fill_a_shared_mapping():
    shared = mmap.mmap(-1, 200 * 1024 * 1024)
    for offset in range(0, len(shared), 4096):
        shared[offset] = 1
    time.sleep(20)


@modes()
@pytest.mark.parametrize("grow", [allocate, allocate_in_several_processes, fill_a_shared_mapping])
def test_memory_past_the_limit_is_out_of_memory_though_the_disk_has_room(cell, grow):
    error = cell.call(grow, tool="roomy").error

    assert error.kind == "out_of_memory"
    assert "128 MB" in error.message
    cell.assert_next_call_works_alone("roomy")


@modes()
def test_memory_that_the_gauge_cannot_see_meets_the_kernels_limit(cell):
    def fill_socket_buffers():
        for _ in range(4):
            if os.fork() == 0:
                break
        held = [socket.socketpair() for _ in range(700)]
        for sender, _ in held:
            sender.send(bytes(1_000_000), socket.MSG_DONTWAIT)
        time.sleep(20)

    assert cell.call(fill_socket_buffers, tool="small").error.kind == "out_of_memory"
    cell.assert_next_call_works_alone("small")


@modes()
def test_files_do_not_use_up_a_tools_memory(cell):
    def write_more_than_memory():
        with Path("big").open("wb") as file:
            for _ in range(200):
                file.write(bytes(1024 * 1024))
        time.sleep(0.1)

    cell.run(write_more_than_memory, tool="roomy")


@modes()
def test_exits_and_signals_are_crashes_that_say_what_happened(cell):
    def exit_137():
        print("last words")
        os._exit(137)

    def die(number):
        os.kill(os.getpid(), number)

    exited = cell.call(exit_137)

    assert (exited.error.kind, exited.stdout) == ("crashed", "last words\n")
    assert "status 137" in exited.error.message
    for number in (signal.SIGKILL, signal.SIGSEGV):
        error = cell.call(die, number).error
        assert error.kind == "crashed"
        assert f"signal {number:d}" in error.message
    cell.assert_next_call_works_alone()


@modes(quick=MODES)
def test_a_cancel_ends_the_running_tool_and_the_next_call_works(cell, engine):
    def wait_to_be_cancelled():
        sleeper = subprocess.Popen(["sleep", "9999"], start_new_session=True)
        print("running\n", end="")  # One write, so that it is one event.
        sleeper.wait()

    script = ScriptedModel(("plain", shipped(wait_to_be_cancelled)), "Done.")
    job = cell.client.submit(Agent(script, tools=[cell.probe.only("plain")]), "Wait.")
    assert next(event for event in job.events() if event.type == "tool_output").text == "running\n"
    before = containers_of(engine, cell.stack.workers[0].id)

    job.cancel()

    assert job.result(timeout=30).finish_reason == "cancelled"
    eventually(lambda: before - containers_of(engine, cell.stack.workers[0].id))
    cell.assert_next_call_works_alone()


@modes(without=["gvisor"])  # Its CPU clocks run on while the host holds it back.
def test_parallel_processes_share_one_cpu(cell):
    def cpus_used():
        started = time.monotonic()
        for _ in range(3):
            if os.fork() == 0:
                while time.monotonic() < started + 1:
                    pass
                os._exit(0)
        seconds = sum(sum(os.wait3(0)[2][:2]) for _ in range(3))
        return seconds / (time.monotonic() - started)

    assert cell.run(cpus_used) < 1.25


def start_processes(most):
    for count in range(most):
        try:
            os.posix_spawn("/bin/sleep", ["sleep", "60"], {})
        except BlockingIOError:
            return count
    return most


@modes()
def test_the_process_limit_fails_inside_the_tool(cell, mode):
    result = cell.call(start_processes, 2 * MAX_PROCESSES)

    if mode == "gvisor":  # The limit counts gVisor's own threads, and it does not survive being refused one.
        assert result.error.kind == "crashed"
    else:
        assert MAX_PROCESSES - 10 < result.output < MAX_PROCESSES
    cell.assert_next_call_works_alone()


def fill_disk(folder):
    written = 0
    try:
        while written < 200:
            Path(folder, str(written)).write_bytes(bytes(1024 * 1024))
            written += 1
    except OSError as error:
        return errno.errorcode[error.errno], written


@modes()
def test_a_full_disk_fails_inside_the_tool_and_is_empty_for_the_next(cell):
    def make_a_sparse_file():
        with Path("sparse").open("wb") as file:
            file.truncate(2**40)

    for _ in range(2):
        assert cell.run(fill_disk, "/tmp", tool="small") == ["ENOSPC", 16]
    assert cell.run(fill_disk, "/dev/shm", tool="small") == ["ENOSPC", 64]
    assert "File too large" in cell.call(make_a_sparse_file, tool="small").error.message


@modes(without=["gvisor"])  # Its tmpfs ignores nr_inodes.
def test_the_limit_on_files_fails_inside_the_tool(cell):
    def make_files(most):
        for count in range(most):
            try:
                os.mknod(str(count))
            except OSError:
                return count
        return most

    assert MAX_FILES - 10 < cell.run(make_files, 2 * MAX_FILES) < MAX_FILES
    cell.assert_next_call_works_alone()


@modes()
def test_forking_and_a_full_disk_do_not_fail_a_neighbour(cell):
    def fork_and_fork():
        for _ in range(10):  # 1,024 processes, each of which goes on trying.
            while True:
                try:
                    os.fork()
                    break
                except OSError:
                    time.sleep(0.01)
        time.sleep(60)

    def work():
        Path("file").write_bytes(bytes(1024 * 1024))
        return subprocess.run(["true"]).returncode

    with ThreadPoolExecutor() as threads:
        forking = threads.submit(cell.call, fork_and_fork, tool="brief")
        filling = threads.submit(cell.run, fill_disk, "/tmp", tool="small")
        neighbours = [cell.run(work, tool="roomy")]
        while not (forking.done() and filling.done()):
            neighbours.append(cell.run(work, tool="roomy"))

    assert set(neighbours) == {0}
    assert forking.result().error.kind in ("timeout", "out_of_memory", "crashed")
    assert filling.result()[0] == "ENOSPC"
    cell.assert_next_call_works_alone()


@modes()
def test_a_gigabyte_of_prints_is_cut_visibly_and_does_not_grow_the_worker(cell):
    def flood():
        for _ in range(1024):
            sys.stdout.write("x" * 1024 * 1024)
        print("kept", file=sys.stderr)
        return "done"

    def resident_bytes():
        status = subprocess.check_output(["ps", "-o", "rss=", "-p", str(cell.stack.workers[0].pid)])
        return int(status) * 1024

    before = resident_bytes()
    with ThreadPoolExecutor() as threads:
        flooding, peak = threads.submit(cell.call, flood), before
        while not wait([flooding], timeout=0.05).done:
            peak = max(peak, resident_bytes())
    result, dropped = flooding.result(), 1024 * MB - MAX_PRINT_BYTES

    assert (result.output, result.stderr, result.dropped_bytes) == ("done", "kept\n", dropped)
    assert result.stdout == "x" * MAX_PRINT_BYTES + f"\n[{dropped} more bytes were cut]\n"
    assert str(dropped) in result.for_model()
    assert peak - before < 50 * MB


@modes()
def test_a_result_past_the_limit_is_refused_and_one_within_it_arrives(cell):
    def repeat(text, times):
        return text * times

    error = cell.call(repeat, "x", MAX_RESULT_BYTES).error

    assert error.kind == "output_too_large"
    assert "16 MB" in error.message
    assert cell.run(repeat, "é" * 5 * MB, 1) == "é" * 5 * MB


def test_many_small_records_arrive_whole_and_redacted_as_a_result_or_a_failure(cell):
    def records(fails):
        rows = [{"n": n, "tags": []} for n in range(20_000)] + [{"key": os.environ["TOKEN"]}]
        if fails:
            raise ToolFailure("bad", "These rows.", details=rows)
        return rows

    returned, failed = (cell.call(records, fails, tool="trusted") for fails in (False, True))

    expected = [{"n": n, "tags": []} for n in range(20_000)] + [{"key": "[redacted]"}]
    assert returned.output == failed.error.details == expected
    assert "Secrets in the returned value" in returned.notices[0]


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("import os; os._exit(3)", "status 3|ended during the imports"),
        ("import time; time.sleep(9999)", "timeout of 3 s"),
        ("held = b'x' * 400_000_000", "more than 128 MB"),
    ],
    ids=["exits", "hangs", "outgrows the ceiling"],
)
@pytest.mark.slow
def test_an_import_that_meets_a_limit_is_one_clear_error(strict_cell, line, reason, preload):
    with pytest.raises(LoadError, match=reason):
        strict_cell.load(line, preload=preload)


@pytest.fixture(scope="module")
def strict_cell(start_module_stack, tmp_path_factory):
    env = {"TOOLCELL_LOAD_SECONDS": "3", "TOOLCELL_CEILING__MEMORY": str(128 * MB)}
    return Cell(start_module_stack(env=env, orchestrators=0), tmp_path_factory.mktemp("strict"))
