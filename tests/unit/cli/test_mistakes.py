"""Mistakes that are refused before any service is needed."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.stack import run_cli
from toolcell import Agent, UsageError

MODEL = "google:gemini-3.8-flash"


def test_version():
    assert run_cli("--version").stdout == f"toolcell {version('toolcell')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "Hi.", "--out", f"{__file__}/results"), "--out needs a folder"),
        (("session", "0" * 20, "--package", "pandas"), "set when it is made"),
        (("session", "--env", "TZ"), "NAME=VALUE"),
        (("sessions", "--close", "a", "--fork", "b"), "either"),
        (("watch", "--group", "sums", "--out", "results"), "are for one job"),
        (("jobs", "--brief"), "--brief is for --export"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(arguments, message):
    refused = run_cli(*arguments)
    assert (refused.returncode, message in refused.stderr) == (2, True)


@pytest.mark.parametrize("arguments", [("call", "tools.py", "add", "-"), ("run", "-")])
def test_endless_input_is_refused(arguments):
    command = ["sh", "-c", 'ulimit -v 1000000; exec "$@" </dev/zero', "sh", sys.executable, "-m", "toolcell"]
    refused = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert (refused.returncode, "over 16 MB" in refused.stderr) == (2, True)


def test_ctrl_c_while_the_commands_load_prints_nothing():
    program = (
        "import signal, toolcell.cli.app as app, toolcell.cli as cli\n"
        "app.build_app = lambda: signal.raise_signal(signal.SIGTERM)\n"
        "cli.main()"
    )
    stopped = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (stopped.returncode, stopped.stderr) == (130, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": ["network"]}, r"client\.load\(path, allow="),
        ({"approval": "ask"}, "approval cannot be 'ask'"),
        ({"settings": "fast"}, "settings cannot be 'fast'"),
        ({"on_approval": True}, "on_approval is a function"),
    ],
)
def test_an_agent_refuses_what_it_cannot_use(options, message):
    with pytest.raises(UsageError, match=message):
        Agent(MODEL, **options)
