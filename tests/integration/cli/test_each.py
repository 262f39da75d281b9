"""`toolcell call --each`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from toolcell import UsageError
from toolcell.cli.each import ArgumentsFile


def test_each_line_gets_its_result_in_order_and_a_failure_exits_with_1(stack, tools_path, tmp_path):
    path = tmp_path / "my sümmen.jsonl"
    path.write_bytes('{"a": 1, "b": 2}\r\n\r\n{"a": "é"}\r\n{"a": 3, "b": 4}'.encode("utf-8-sig"))
    called = stack.cli("call", tools_path, "add", "--each", path)

    records = [json.loads(line) for line in called.stdout.splitlines()]
    assert [(each["line"], each["ok"], each["output"]) for each in records] == [
        *((1, True, 3), (3, False, None), (4, True, 7))
    ]
    assert (called.returncode, "2 of 3 calls succeeded." in called.stderr) == (1, True)


def test_a_pipe_is_answered_while_it_is_silent_up_to_a_bad_line(stack, tools_path):
    command = [sys.executable, "-m", "toolcell", "call", tools_path, "add", "--each", "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env={**os.environ, **stack.env}, text=True, **pipes) as process:
        print('{"a": 1, "b": 2}', file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["output"] == 3
        rest, errors = process.communicate('{"a": 2, "b": 2}\n{"a":\n{"a": 0, "b": 0}\n', timeout=120)

    assert (json.loads(rest)["output"], process.returncode) == (4, 2)
    assert "line 3: This is not one whole JSON value" in errors


def test_ctrl_c_says_how_far_the_calls_got(stack, tools_path):
    command = [sys.executable, "-m", "toolcell", "call", tools_path, "add", "--each", "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env={**os.environ, **stack.env}, text=True, **pipes) as process:
        print('\n{"a": 1, "b": 2}', file=process.stdin, flush=True)
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()

    assert (process.returncode, "1 of 1 calls succeeded. Stopped after line 2." in errors) == (130, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n[1, 2]\n', "line 2: A line is a JSON object .* Nothing ran"),
        ('{"a": 1}'.encode("utf-16"), "line 1: This is not UTF-8"),
        (b"\r\n", "holds no calls"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_before_any_call(tmp_path, content, message):
    if content:
        (tmp_path / "calls.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        ArgumentsFile(tmp_path / "calls.jsonl")
