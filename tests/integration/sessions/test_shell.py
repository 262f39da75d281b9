"""A session's shell and file tools, as a model and as a program use them."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.sessions import printed
from tests.support.stack import eventually


@pytest.fixture
def shell(shared_session):
    """The model's tool."""

    def shell(command, **others):
        result = shared_session.tools.call("run_shell", {"command": command, **others})
        assert result.ok, result.error
        return result.output

    return shell


def test_a_command_gives_its_exit_code_and_both_streams(shell):
    assert shell("echo out; echo err >&2; exit 3") == {"exit_code": 3, "stdout": "out\n", "stderr": "err\n"}
    assert shell("kill -9 0")["exit_code"] == 137
    assert shell("yes | head -1") == {"exit_code": 0, "stdout": "y\n", "stderr": ""}


def test_each_command_starts_in_the_workspace(shared_session, shell):
    shell("A=1; cd /tmp")
    assert shared_session.run_shell("pwd", cwd="/usr").output["stdout"] == "/usr\n"
    assert shell("pwd; echo $PWD")["stdout"] == "/workspace\n/workspace\n"


def test_a_background_process_may_go_on_printing_after_its_command_has_returned(shell):
    flood = "until [ -e /tmp/go ]; do sleep 0.01; done; seq 500000 && seq 500000 >&2 && touch /tmp/flooded"
    assert shell(f"({flood}) & echo started")["stdout"] == "started\n"
    assert shell("touch /tmp/go; until [ -e /tmp/flooded ]; do sleep 0.01; done", timeout=20) == {
        "exit_code": 0,
        "stdout": "",
        "stderr": "",
    }


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("export KEPT=$'two\\nlines é'", "two\nlines é"),
        ("echo 'export KEPT''='sourced > /tmp/settings; . /tmp/settings; exit 4", "sourced"),
        ("KEPT+=' more'", "before more"),
        ("set -eux -o noclobber; export KEPT=strict PATH=$PATH:/nowhere; false", "strict"),
        ("unset KEPT", "unset"),
        ("KEPT=once true", "before"),
        ("(export KEPT=inner)", "before"),
    ],
)
def test_exported_variables_last(shared_session, shell, command, value):
    shell("export KEPT=before")
    assert "env -0" not in shell(command)["stderr"]
    assert shell('printf %s "${KEPT-unset}$BASH_ENV"')["stdout"] == value
    assert shared_session.run_shell(["sh", "-c", 'printf %s "${KEPT-unset}"']).output["stdout"] == value


def test_a_virtual_environment_stays_active_in_a_copy_of_the_session(session):
    session.run_shell("python3 -m venv --without-pip /tmp/v && source /tmp/v/bin/activate")
    with session.fork() as copy:
        assert copy.run_shell("command -v python").output["stdout"] == "/tmp/v/bin/python\n"


def test_commands_that_overlap_keep_each_others_exports(shared_session, shell):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(shell, "export SLOW=1; touch /tmp/a; until [ -e /tmp/b ]; do sleep 0.01; done")
        shell("until [ -e /tmp/a ]; do sleep 0.01; done; export QUICK=2")
        shell("touch /tmp/b")
        slow.result()
    assert shell("echo $SLOW $QUICK")["stdout"] == "1 2\n"


def test_a_timeout_ends_the_command_and_spares_earlier_ones(shared_session, shell):
    server = shell("sleep 600 & echo $!")["stdout"].strip()
    command = "trap '' TERM; sleep 600 & echo $! > /tmp/pid; seq 100000; wait; touch went-on"
    result = shared_session.tools.call("run_shell", {"command": command}, timeout=0.5)

    assert result.error.kind == "timeout"
    shown = json.loads(result.for_model().partition("\n")[0])["stdout"]
    assert shown.startswith("1\n2\n") and shown.endswith("99999\n100000\n")
    eventually(lambda: shell("kill -0 $(cat /tmp/pid)")["exit_code"], 10)
    assert shell(f"kill {server} && test ! -e went-on")["exit_code"] == 0


@pytest.mark.parametrize("prefix", ["", "trap '' TERM;"])
def test_a_timeout_ends_processes_in_groups_of_their_own(shell, prefix):
    command = f'timeout 600 sh -c "{prefix} echo \\$\\$; exec sleep 600"; echo done'
    pid = int(shell(command, timeout=0.5)["stdout"])
    eventually(lambda: shell(f"kill -0 {pid}")["exit_code"], 10)


def test_a_variable_that_was_given_to_one_command_is_not_kept(shared_session, shell):
    shell("export GIVEN=before")
    shared_session.run_shell("export GIVEN=$GIVEN:more OTHER=kept", env={"GIVEN": "once"})
    assert shell("echo $GIVEN $OTHER")["stdout"] == "before kept\n"


def test_a_model_can_give_a_command_less_time(shared_session, shell):
    output = shell("trap 'echo tidied' EXIT; echo begun; sleep 600", timeout=0.3)
    assert (output["exit_code"], output["stdout"]) == (124, "begun\ntidied\n")
    assert "0.3 seconds" in output["note"]
    assert (
        "more than 0" in shared_session.tools.call("run_shell", {"command": "", "timeout": 0}).error.message
    )


def test_a_program_gets_its_arguments_input_and_variables_as_they_are(shared_session):
    def run(*command, **options):
        return shared_session.run_shell(command, **options).output["stdout"]

    assert run("printf", "%s|", "$HOME *", "", "é") == "$HOME *||é|"
    assert run("wc", "-c", stdin=bytes(range(256)) * 20_000) == "5120000\n"
    assert run("find", "/tmp", "-name", "*stdin*") == ""
    assert run(Path("/bin/echo"), Path("a b"), cwd=Path("/tmp"), timeout=30) == "a b\n"
    assert run("cat", stdin="é") + run("cat") == "é"
    assert shared_session.run_shell("B=1; echo $ONCE", env={"ONCE": "a b"}).output["stdout"] == "a b\n"
    assert run("printenv", "ONCE") == ""


def test_a_command_that_cannot_start_says_why(shared_session):
    run = shared_session.run_shell
    assert run(["nope"]).output == {
        "exit_code": 127,
        "stdout": "",
        "stderr": "nope: No such file or directory\n",
    }
    assert run(["/etc/passwd"]).output["exit_code"] == 126
    assert run("true", cwd="nowhere").error.details == {"errno": errno.ENOENT}
    for command, env, words in [
        ([], {}, "empty"),
        ("\0", {}, "NUL"),
        ("", {"A=": ""}, "name"),
        ("#" * 2**17, {}, "128 KB"),
    ]:
        assert words in run(command, env=env).error.message


def test_a_program_gets_all_of_a_long_output_and_a_model_its_ends(shared_session):
    whole = shared_session.run_shell("seq 300000")
    assert whole.output == {
        "exit_code": 0,
        "stdout": "".join(f"{n + 1}\n" for n in range(300_000)),
        "stderr": "",
    }
    assert len(whole.for_model()) < 30_000 and "300000" in whole.for_model()

    cut = shared_session.run_shell("printf 0123456789", max_output_bytes=4).output
    assert (cut["stdout"], cut["cut_bytes"]) == ("01\n[6 bytes cut here]\n89", 6)
    # As JSON, each of these takes six bytes.
    assert shared_session.run_shell("head -c 3M /dev/zero; exit 2").output["exit_code"] == 2


def test_the_models_file_tools_reach_tmp_and_no_further(shared_session, shell):
    def call(name, **arguments):
        return shared_session.tools.call(name, arguments).for_model()

    call("write_file", path="/tmp/logs/a.txt", content="one\n")
    call("edit_file", path="/tmp/logs/a.txt", old="one", new="two")
    assert call("read_file", path="/tmp/logs/a.txt") == "two\n"
    assert call("list_files", path="/tmp/logs") == "/tmp/logs/a.txt (4 bytes)"
    assert call("search_files", pattern="tw", path="/tmp/logs") == "/tmp/logs/a.txt:1:two"
    assert "/tmp/logs/a.txt" in call("read_file", path="/tmp/logs/A.txt")
    assert "outside_workspace" in call("read_file", path="/etc/passwd")
    shell("mkfifo /tmp/logs/pipe")
    assert "is a pipe" in call("read_file", path="/tmp/logs/pipe")
    assert call("search_files", pattern="tw", path="/tmp/logs") == "/tmp/logs/a.txt:1:two"


def test_a_search_that_never_ends_is_interrupted(shared_session):
    shared_session.files.write("/tmp/slow.txt", "a" * 100)
    arguments = {"pattern": "(a+)+b", "path": "/tmp/slow.txt"}
    result = shared_session.tools.call("search_files", arguments, timeout=0.2)
    assert (result.error.kind, result.lost) == ("timeout", None)


def test_the_file_tools_and_the_shell_have_the_same_home(shared_session, shell):
    def write(path):
        return shared_session.tools.call("write_file", {"path": path, "content": "a"}).for_model()

    assert write("~/note.txt") == "Wrote 1 byte to ~/note.txt."
    write("~backup")
    assert shell("cat ~/note.txt ./~backup; test ! -e ./~") == {"exit_code": 0, "stdout": "aa", "stderr": ""}


def test_a_search_for_a_process_does_not_find_the_commands_own_shell(shell):
    assert shell("pgrep -f no-such-server; echo $? $#; env | grep no-such-server")["stdout"] == "1 0\n"


def test_a_virtual_environment_can_be_left_in_a_later_command(session):
    def run(command):
        return session.run_shell(command).output["stdout"]

    state = "echo $PATH ${VIRTUAL_ENV-none}"
    before = run(state)
    run("python3 -m venv --without-pip 'a [1]' b && source 'a [1]/bin/activate'")
    run("source b/bin/activate")
    assert run(state).startswith("/workspace/b/bin:")
    run("deactivate")
    assert run(state) == before
    described = {tool.name: tool.description for tool in session.tools.tools}
    assert all("virtual environment" in described[name] for name in ("run_python", "run_shell"))


def test_a_full_disk_names_its_limit_and_the_exports_that_it_cost(client):
    with client.session(disk="16MB") as session:

        def call(name, **arguments):
            return session.tools.call(name, arguments).for_model()

        told = call("run_shell", command="cat /dev/zero > /tmp/full")
        assert "16 MB" in told and "disk=" in told
        assert "disk=" in call("write_file", path="/tmp/more", content="a")
        assert "not kept" in call("run_shell", command="export A=1")
        assert "not kept" in session.run_shell("export A=1").output["note"]
        assert "note" not in session.run_shell("rm /tmp/full; export A=1").output


def test_a_model_reads_only_the_last_frame_of_a_progress_bar_and_no_colours(shared_session, shell):
    bar = "".join(f"\r{n} of 2000" for n in range(2001))
    text = f"{bar}\n\x1b[1;31mwarning\x1b(B\x1b[m\r\n{bar}\n"
    shared_session.files.write("/tmp/bar", text)
    shown = "2000 of 2000\nwarning\r\n2000 of 2000\n"
    assert shell("cat /tmp/bar")["stdout"] == shown

    command = shared_session.run_shell("cat /tmp/bar")
    cell = shared_session.run_python("print(open('/tmp/bar', newline='').read(), end='')")
    assert command.output["stdout"] == cell.stdout == text
    assert [json.loads(each.for_model())["stdout"] for each in (command, cell)] == [shown, shown]


def test_a_folder_that_cannot_be_read_does_not_spoil_a_listing(shared_session):
    printed(
        shared_session.run_shell("mkdir -p /tmp/listed/shut; touch /tmp/listed/a; chmod 0 /tmp/listed/shut")
    )

    listing = shared_session.tools.call("list_files", {"path": "/tmp/listed"})

    assert listing.output == "/tmp/listed/a (0 bytes)\n/tmp/listed/shut (not opened: Permission denied)"


def wait_for_standby(session):
    """The pid of the bash that waits for the next command."""

    def find():
        printed(session.run_shell("true"))  # Each time: starting one ahead is an attempt, not a promise.
        return printed(session.run_python("!sleep 0.05; pgrep -f '[-]u 213 _command'; true"))

    return eventually(find)


def test_a_shell_that_started_ahead_runs_its_command_as_any_other(session):
    probe = "ls /proc/$$/fd; env; umask; grep ^Sig[BI] /proc/self/status; "
    probe += "echo ' é\x01\\ ' $SHLVL $-; cat\n"
    pid = wait_for_standby(session)
    ahead = printed(session.run_shell(f"echo $$; {probe}"))

    assert ahead == pid + printed(session.run_shell(f"{probe}#{'x' * 5000}"))


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_command_runs_although_the_waiting_shell_was_signalled(session, signal):
    pid = wait_for_standby(session).strip()
    printed(
        session.run_python(
            f"!kill -{signal} {pid}; until grep -q '^State:.[TZ]' /proc/{pid}/status; do :; done"
        )
    )

    assert printed(session.run_shell("echo ran", timeout=20)) == "ran\n"


def test_a_waiting_shell_is_no_loss_but_its_commands_subshell_is(session):
    wait_for_standby(session)
    with session.fork() as copy:
        assert copy.run_python("1").lost is None

    printed(session.run_shell("mkfifo /tmp/never; (: < /tmp/never) &"))
    with session.fork() as copy:
        assert len(copy.run_python("1").lost.processes) == 1
