import base64

import pytest

from toolcell import UsageError, code_tools

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def tools(client):
    return client.load_bundle(*code_tools().pack())


@pytest.fixture
def workspace(client):
    return client.workspace({"notes.txt": b"one\r\ntwo\r\ntwo\r\n", "pics/dot": PNG, "blob": b"\0"})


@pytest.fixture
def call(tools, workspace):
    return lambda name, **arguments: tools.call(name, arguments, workspace=workspace)


def test_the_descriptions_say_what_lasts_and_no_grant_is_needed(tools):
    described = {tool.name: tool for tool in tools.tools}
    assert described.keys() == {
        "run_python",
        "run_shell",
        "read_file",
        "write_file",
        "edit_file",
        "list_files",
    }
    assert all("between calls" in described[name].description for name in described.keys() - {"read_file"})
    assert not any(tool.permissions.network for tool in tools.tools)


def test_a_bad_package_is_refused_at_once():
    with pytest.raises(UsageError, match="as pip would"):
        code_tools(packages=["pandas matplotlib"])


def test_files_last_between_calls_and_variables_do_not(call):
    call("run_python", code="x = 1\nunclosed = open('mine.py', 'w')\nunclosed.write('y = 2')")
    assert call("run_python", code="import mine\nmine.y, 'x' in dir()").output["stdout"] == "(2, False)\n"


@pytest.mark.parametrize(
    ("code", "exit_code", "stderr"),
    [
        ("raise SystemExit(3)", 3, ""),
        ("import sys; sys.exit('why')", 1, "why\n"),
        ("import os; os._exit(4)", 4, ""),
        ("import os; os.abort()", 134, ""),
        ("input()", 1, "EOFError"),
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "<code>", line 2, in <module>\n    1 / 0'),
    ],
)
def test_a_script_that_fails_is_an_ordinary_result_and_its_files_land(call, code, exit_code, stderr):
    result = call("run_python", code=f"print('so far'); open('made', 'w').close()\n{code}")
    assert (result.output["exit_code"], result.output["stdout"]) == (exit_code, "so far\n")
    assert stderr in result.output["stderr"]
    assert [file.path for file in result.files] == ["made"]


def test_a_script_runs_as_it_would_by_itself(call):
    code = """
import atexit, multiprocessing, subprocess, threading
def square(n): return n * n
if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(pool.map(square, [2, 3]))
    subprocess.run(["echo", "child"])
    atexit.register(print, "exit")
    threading.Timer(0.05, print, ["thread"]).start()
"""
    assert call("run_python", code=code).output == {
        "exit_code": 0,
        "stdout": "[4, 9]\nchild\nthread\nexit\n",
        "stderr": "",
    }
    assert "SyntaxError" in call("run_python", code="def (").output["stderr"]


def test_a_command_gives_its_output_and_does_not_wait_for_the_background(call):
    result = call("run_shell", command="sleep 999 & yes é | head -n 1; echo oops >&2; exit 7")
    assert result.output == {"exit_code": 7, "stdout": "é\n", "stderr": "oops\n"}


def test_a_long_output_keeps_both_ends_and_shows_the_cut(call):
    stdout = call("run_shell", command="seq 1000000").output["stdout"]
    assert stdout.startswith("1\n2\n") and stdout.endswith("\n1000000\n")
    assert f"[{6_888_896 - 16_384} bytes cut here]" in stdout


def test_files_can_be_written_edited_read_and_listed(call, workspace):
    call("write_file", path="new/é.txt", content="é")
    assert call("edit_file", path="notes.txt", old="two", new="2").error.code == "ambiguous"
    assert call("edit_file", path="notes.txt", old="three", new="3").error.code == "no_match"
    call("edit_file", path="/workspace/notes.txt", old="one\ntwo", new="1\n2")

    assert workspace.read("notes.txt") == b"1\r\n2\r\ntwo\r\n"
    assert call("read_file", path="notes.txt", first_line=2, line_count=1).output == (
        "2\r\n[The file has 11 bytes, and goes on at line 3.]"
    )
    assert call("list_files").output.splitlines()[:4] == [
        "blob (1 bytes)",
        "new/",
        "new/é.txt (2 bytes)",
        "notes.txt (11 bytes)",
    ]


def test_a_huge_line_is_cut(call):
    call("write_file", path="wide", content="x" * 100_000 + "\nend")
    assert call("read_file", path="wide").output == "x" * 4096 + "[95905 bytes cut here]\nend"


def test_a_picture_comes_back_as_an_image(call):
    (image,) = call("read_file", path="pics/dot").images
    assert (image.data, image.media_type) == (PNG, "image/png")


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("../tmp/x", "outside_workspace"),
        ("nothing", "not_found"),
        ("pics", "file_error"),
        ("blob", "not_text"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(call, path, code):
    assert call("read_file", path=path).error.code == code


def test_the_command_line_takes_files_in_and_out(stack, tmp_path):
    (tmp_path / "in.txt").write_text("b\na\n")
    arguments = '{"command": "sort in.txt > sorted.txt"}'
    done = stack.cli("call", "code", "run_shell", arguments, "--file", "in.txt", "--out", "out", cwd=tmp_path)
    assert "added: sorted.txt" in done.stderr
    assert (tmp_path / "out/sorted.txt").read_text() == "a\nb\n"
