import base64
import json

import pytest

from toolcell import UsageError, code_tools

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def tools(client):
    return client.load(code_tools())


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
        "search_files",
    }
    assert all("between calls" in described[name].description for name in ("run_python", "run_shell"))
    assert not any(tool.permissions.network for tool in tools.tools)


@pytest.mark.parametrize("lines", [{"first_line": 0}, {"line_count": -1}])
def test_lines_that_cannot_exist_are_refused(call, lines):
    assert "1 or more" in call("read_file", path="notes.txt", **lines).error.message


def test_a_new_timestamp_on_an_uploaded_file_is_no_change(client, tools, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    result = tools.call(
        "run_shell", {"command": "touch a.txt"}, workspace=client.workspace([tmp_path / "a.txt"])
    )
    assert (result.ok, result.files) == (True, ())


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
        ("1 / 0", 1, '.py", line 2, in <module>\n    1 / 0'),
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
def test_a_file_that_is_not_utf8_is_not_edited_and_reading_says_so(client, tools, encoding):
    content = "café\nleite\n".encode(encoding)
    workspace = client.workspace({"list.txt": content})
    edit = tools.call("edit_file", {"path": "list.txt", "old": "leite", "new": "pão"}, workspace=workspace)
    assert "not UTF-8" in edit.for_model() and not edit.ok
    assert "not UTF-8" in tools.call("read_file", {"path": "list.txt"}, workspace=workspace).for_model()
    assert workspace.read("list.txt") == content


def test_a_line_that_is_cut_inside_a_character_is_still_utf8(call):
    call("write_file", path="wide", content="€" * 2000)
    assert call("read_file", path="wide").output == "€" * 1365 + "[1905 bytes cut here]\n"


@pytest.mark.parametrize(
    ("content", "old", "new", "edited"),
    [
        ("\ufeffa\r\nb\r\n", "a\nb", "é\nb", "\ufeffé\r\nb\r\n"),
        ("a\r\nb\r\nc\nd\n", "a\nb", "1\n2", "1\r\n2\r\nc\nd\n"),
        ("a\r\nb\nc\r\n", "c", "c\n\\1", "a\r\nb\nc\r\n\\1\r\n"),
        ("a\r\nb\nc\r\n", "b", "1\n2", "a\r\n1\n2\nc\r\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\r\nb", "\r\n", "\n", "a\nb"),
    ],
)
def test_an_edit_keeps_the_line_ends_around_it(call, workspace, content, old, new, edited):
    call("write_file", path="text", content=content)
    assert call("edit_file", path="text", old=old, new=new).ok
    assert workspace.read("text").decode() == edited


def test_a_passage_that_overlaps_itself_is_ambiguous(call):
    call("write_file", path="text", content="x\nx\nx\n")
    assert call("edit_file", path="text", old="x\nx", new="y").error.code == "ambiguous"


def test_an_edit_keeps_the_mode_and_goes_through_a_link(call):
    call("run_shell", command="echo 'echo one' > run; chmod +x run; ln -s run link")
    call("edit_file", path="link", old="one", new="two")
    assert call("run_shell", command="./run; readlink link").output["stdout"] == "two\nrun\n"


@pytest.mark.parametrize(
    ("real", "asked", "spelt"),
    [
        ("9.41\u202fAM.txt", "9.41 AM.txt", "U+202F NARROW NO-BREAK SPACE"),
        ("cafe\u0301/menu.txt", "caf\u00e9/menu.txt", r'"cafe\u0301/menu.txt"'),
        ("Docs/README.md", "docs/readme.md", '"Docs/README.md"'),
    ],
)
def test_a_name_that_only_looks_right_is_answered_with_the_real_one(call, real, asked, spelt):
    call("write_file", path=real, content="a")
    for name, more in [("read_file", {}), ("edit_file", {"old": "a", "new": "b"}), ("list_files", {})]:
        assert spelt in call(name, path=asked, **more).error.message
    assert spelt in call("write_file", path=asked, content="b").output


def test_a_listing_puts_the_project_first_and_says_what_it_left_out(client, tools):
    clutter = [".git/objects", "env/lib", "web/node_modules/left-pad", "src/__pycache__", "data"]
    files = {f"{folder}/{n}": "" for folder in clutter for n in range(600 if folder == "data" else 3)}
    workspace = client.workspace({**files, "env/pyvenv.cfg": "", "src/shop/api/orders.py": ""})
    listing = tools.call("list_files", workspace=workspace).output

    assert "src/shop/api/orders.py" in listing
    assert not any(word in listing for word in ("objects", "env/lib", "left-pad", "__pycache__/0"))
    assert ".git/ (not opened" in listing
    shown = sum(line.startswith("data/") for line in listing.splitlines()) - 1
    assert f"{600 - shown} in data/" in listing
    assert ".git/objects/0" in tools.call("list_files", {"path": ".git"}, workspace=workspace).output


def test_a_script_has_a_file_beside_the_workspaces_and_leaves_none(call):
    code = """
import inspect, pickle, sys
from pathlib import Path
class Point: pass
assert sys.argv == [__file__] and "Point" in Path(__file__).read_text()
assert inspect.getsource(Point) == "class Point: pass\\n"
assert type(pickle.loads(pickle.dumps(Point()))) is Point
(Path(__file__).resolve().parent / "made").touch()
"""
    result = call("run_python", code=code)
    assert (result.output["stderr"], [file.path for file in result.files]) == ("", ["made"])
    listed = call("run_python", code="import os; sorted(os.listdir())").output["stdout"]
    assert listed == "['blob', 'made', 'notes.txt', 'pics']\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_of_new_interpreters_finds_the_scripts_functions(call, method):
    call("write_file", path="limits.py", content="POWER = 2")
    code = f"""
import concurrent.futures, multiprocessing, limits
def square(n): return n ** limits.POWER
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
        print(list(pool.map(square, [2, 3])))
"""
    result = call("run_python", code=code)
    assert (result.output, result.files) == ({"exit_code": 0, "stdout": "[4, 9]\n", "stderr": ""}, ())


def test_a_script_ends_as_python_does(call, workspace):
    call("write_file", path="journal.py", content="file = open('journal.txt', 'w')")
    code = """
import journal, threading
journal.file.write("kept")
WORD = "bye"
class Guest:
    def __del__(self): print(WORD)
guest = Guest()
def spin():
    while WORD: pass
threading.Thread(target=spin, daemon=True).start()
"""
    assert call("run_python", code=code).output == {"exit_code": 0, "stdout": "bye\n", "stderr": ""}
    assert workspace.read("journal.txt") == b"kept"


@pytest.mark.parametrize(
    ("command", "kind", "last"),
    [
        ("echo one; sleep 60", "timeout", "one\n"),
        ("python3 -c 'import time; print(1); time.sleep(60)'", "timeout", "1\n"),
        ("seq 100000; sleep 60", "timeout", "\n100000\n"),
        ("echo one; sleep 0.1; tail /dev/zero", "out_of_memory", "one\n"),
        ("echo one; sleep 0.1; kill -SEGV $PPID", "crashed", "one\n"),
    ],
)
def test_a_stopped_command_gives_its_output_so_far_and_no_invitation(client, command, kind, last):
    tools = client.load_bundle(*code_tools(timeout=1.5, memory="128MB").pack())
    text = tools.call("run_shell", {"command": command}).for_model()
    seen = json.loads(text)
    assert seen["error"]["kind"] == kind
    assert seen["stdout"].endswith(last)
    assert "not saved" in text and "retryable" not in text and len(text) < 25_000


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"allow": ["secret:*"]}, "each secret in full"),
        ({"allow": ["scope:orders"]}, "whatever a model writes"),
        ({"env": ["A=1"]}, "maps names to text"),
        ({"env": {"A B": "1"}}, "not a variable's name"),
        ({"env": {"PORT": 80}}, "PORT in env must be valid text"),
        ({"env": {"A": "x" * 70_000}}, "over 64 KB"),
        ({"timeout": float("nan")}, "number of seconds"),
        ({"memory": "lots"}, "512MB"),
        ({"disk": 0}, "above 0"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises(UsageError, match=words):
        code_tools(**options)


SOURCES = {
    "a.py": "\ufeffimport os\r\nx = f(1)\r\n",
    "src/deep/b.ts": "const X = f(2)",
    "src/c.tsx": b"caf\xe9 f(3)\n",
    "long.js": f"{'a' * 5000}needle{'b' * 5000}",
    "many.txt": "row\n" * 1000,
    "blob": b"\0f(4)",
    "node_modules/d.py": "f(5)",
}


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        (
            {"pattern": r"f\(\d\)$"},
            "a.py:2:x = f(1)\nsrc/c.tsx:1:caf\ufffd f(3)\nsrc/deep/b.ts:1:const X = f(2)",
        ),
        ({"pattern": "^import"}, "a.py:1:import os"),
        ({"pattern": "f(", "literal": True, "glob": "*.py"}, "a.py:2:x = f(1)"),
        (
            {"pattern": "x =", "ignore_case": True, "glob": "src/**/*.{ts,tsx}"},
            "src/deep/b.ts:1:const X = f(2)",
        ),
        ({"pattern": "f", "glob": "/workspace/*.py"}, "a.py:2:x = f(1)"),
        ({"pattern": "f", "path": "node_modules"}, "node_modules/d.py:1:f(5)"),
        ({"pattern": "needle"}, f"long.js:1:[...]{'a' * 100}needle{'b' * 194}[...]"),
        ({"pattern": "absent", "glob": "src/**/*.ts*"}, "[Nothing matches, in 2 files.]"),
    ],
)
def test_a_search_finds_lines_in_the_projects_text_files(client, tools, arguments, found):
    assert tools.call("search_files", arguments, workspace=client.workspace(SOURCES)).output == found


def test_a_search_is_bounded_and_explains_a_bad_pattern(client, tools):
    *lines, last = tools.call(
        "search_files", {"pattern": "row"}, workspace=client.workspace(SOURCES)
    ).output.split("\n")
    assert (len(lines), "There are more" in last) == (200, True)
    for pattern in ("f(", "(?u)(?a)f", "(" * 2000):
        assert "set literal" in tools.call("search_files", {"pattern": pattern}).error.message


def test_a_clean_call_can_be_followed_and_given_less_time(tools):
    pieces = []
    result = tools.call("run_shell", {"command": "echo begun; sleep 60"}, timeout=1, on_output=pieces.append)
    assert (result.error.kind, [piece.text for piece in pieces]) == ("timeout", ["begun\n"])
    assert tools.call("run_shell", {"command": "sleep 1.1"}).ok


def test_the_home_folder_is_outside_the_workspace(call):
    assert call("write_file", path="~/note.txt", content="a").error.code == "outside_workspace"


@pytest.mark.parametrize(
    ("command", "fault"), [("a\0", "NUL"), ("#" * 200_000, "128 KB")], ids=["NUL", "long"]
)
def test_a_clean_shell_explains_a_command_that_linux_would_refuse(call, command, fault):
    error = call("run_shell", command=command).error
    assert error.code == "invalid_arguments" and fault in error.message


def test_a_clean_shell_does_not_find_itself_and_drops_redrawn_text(call):
    command = r"pgrep -f no-such-server; printf 'old\r\033[1m%s\n' $?"
    assert call("run_shell", command=command).output["stdout"] == "1\n"
