"""Whole evaluations, with Inspect's stand-in for a model."""

import re
import signal
import subprocess
import sys

import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python, text_editor
from inspect_ai.util import SandboxEnvironmentSpec

from tests.support.stack import eventually
from toolcell import NotFoundError
from toolcell.adapters.inspect_ai import ToolcellConfig

pytestmark = pytest.mark.slow


@pytest.fixture
def tenant(stack, tmp_path, monkeypatch):
    """A client of the tenant whose sessions the evaluation makes."""
    name = tmp_path.name.replace("_", "-")
    own = {"TOOLCELL_TENANT": name, "INSPECT_DISPLAY": "none", "XDG_DATA_HOME": str(tmp_path / "data")}
    for variable, value in (stack.env | own).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.chdir(tmp_path)
    return stack.client(name)


def evaluate(samples, sandbox, *calls, python_timeout=None, **options):
    """The model makes the same calls in each sample."""

    def reply(messages, *_):
        done = sum(message.role == "tool" for message in messages)
        output = (
            ModelOutput.for_tool_call("mockllm", *calls[done])
            if done < len(calls)
            else ModelOutput.from_content("mockllm", "Done.")
        )
        output.usage = ModelUsage()  # Counting tokens would download a vocabulary.
        return output

    tools = use_tools(bash(), python(timeout=python_timeout), text_editor())
    task = Task(samples, solver=[tools, generate()], sandbox=sandbox)
    [log] = inspect_ai.eval(task, model=get_model("mockllm/model", custom_outputs=reply), **options)
    return read_eval_log(log.location)


def answers(sample):
    return [message for message in sample.messages if message.role == "tool"]


def test_each_sample_has_a_session_with_its_files_its_setup_and_the_config(tenant):
    samples = [
        Sample("Go.", files={"data/née.txt": f"{word}\r\n"}, setup=f"echo {word} >> /tmp/set-up")
        for word in ("one", "two")
    ]
    config = ToolcellConfig(packages=["tabulate"], env={"WORD": "shared"}, memory="512MB")

    log = evaluate(
        samples,
        SandboxEnvironmentSpec("toolcell", config),
        ("bash", {"command": "cat data/* /tmp/set-up; echo $WORD | tabulate -f plain | tee made"}),
        ("python", {"code": "import tabulate as t; print(t.__name__, open('made').read(), end='')"}),
    )

    assert log.status == "success", log.error
    assert [[answer.text for answer in answers(sample)] for sample in log.samples] == [
        [f"{word}\r\n{word}\nshared\n", "tabulate shared\n"] for word in ("one", "two")
    ]
    assert log.eval.sandbox.config == config
    assert tenant.sessions() == []


def test_a_models_mistakes_come_back_to_it_and_the_sample_goes_on(tenant, monkeypatch):
    monkeypatch.setenv("INSPECT_SANDBOX_MAX_EXEC_OUTPUT_SIZE", "2048")

    log = evaluate(
        [Sample("Go.")],
        "toolcell",
        ("python", {"code": "print('so far')\nwhile True: pass"}),
        ("bash", {"command": "seq 10000"}),
        ("bash", {"command": "echo " + "x" * 200_000}),
        ("bash", {"command": "echo still here"}),
        python_timeout=2,
    )

    endless, noisy, overlong, last = answers(log.samples[0])
    assert (endless.error.type, endless.text.splitlines()[0]) == ("timeout", "so far")
    assert (noisy.error.type, noisy.text[-6:]) == ("limit", "10000\n")
    assert "2 KiB" in noisy.error.message
    assert "Put the text in a file" in overlong.text
    assert last.text == "still here\n"


def test_a_tool_that_needs_inspects_helper_program_works(tenant):
    log = evaluate(
        [Sample("Go.")],
        "toolcell",
        ("text_editor", {"command": "create", "path": "/workspace/made", "file_text": "edited"}),
        ("bash", {"command": "cat made"}),
    )

    assert answers(log.samples[0])[-1].text == "edited"


def test_a_failed_setup_leaves_no_session(tenant):
    log = evaluate([Sample("Go.", setup="echo broken >&2; exit 1")], "toolcell")

    assert "broken" in log.error.message
    assert tenant.sessions() == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("pakages: [six]", "pakages: Extra inputs"),
        ("packages: [", "expected the node content"),
        ("- six", "valid dictionary"),
        ("memory: much", "Give a number of bytes"),
    ],
)
def test_a_bad_config_stops_the_task_and_says_why(tenant, tmp_path, text, reason):
    (tmp_path / "bad.yaml").write_text(text)

    log = evaluate([Sample("Go.")], ("toolcell", "bad.yaml"))

    assert reason in log.error.message


def test_without_cleanup_a_session_stays_until_inspects_command_deletes_it(tenant, tmp_path, capsys):
    (tmp_path / "toolcell.yaml").write_bytes("\ufeffallow: [packages]\r\nenv: {WORD: café}\r\n".encode())

    evaluate([Sample("Go.", setup="echo $WORD > made")], "toolcell", sandbox_cleanup=False)

    [session] = tenant.sessions()
    assert session.files.read("made") == "café\n".encode()
    assert "packages" in session.tools.inner.spec.grants
    command = re.search(r"inspect (sandbox cleanup .*)", capsys.readouterr().out)[1]
    subprocess.run([sys.executable, "-m", "inspect_ai._cli.main", *command.split()], check=True)
    with pytest.raises(NotFoundError):
        session.files.list()


def test_the_command_line_finds_the_sandbox_and_an_interrupt_leaves_nothing(tenant, tmp_path):
    (tmp_path / "waiting.py").write_text(
        "from inspect_ai import Task, task\n"
        "from inspect_ai.dataset import Sample\n"
        "@task\n"
        "def waiting():\n"
        "    return Task([Sample('Go.', setup='touch started; sleep 200')], sandbox='toolcell')\n"
    )
    command = [sys.executable, "-m", "inspect_ai._cli.main", "eval", "waiting.py", "--model", "mockllm/model"]
    with subprocess.Popen(command) as process:
        try:
            [session] = eventually(tenant.sessions)
            eventually(lambda: "started" in session.files.list())
        finally:
            process.send_signal(signal.SIGINT)

    assert tenant.sessions() == []
    with pytest.raises(NotFoundError):
        session.files.list()
