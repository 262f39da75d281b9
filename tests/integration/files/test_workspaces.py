import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.components import missing
from tests.support.trees import ODD_TREE, make_tree, read_tree
from toolcell import Agent, AsyncClient, Client, NotFoundError, ScriptedModel, UsageError

READ_ALL = "result = {str(path): path.read_text() for path in Path().rglob('*') if path.is_file()}"
VANDALISE = "Path('kept').write_text('spoilt'); os.remove('d/inner'); os.rmdir('d'); Path('new').touch()\n"
START = {"kept": "1", "d/inner": "2"}


@pytest.fixture(scope="module")
def tools(client, file_tools_path):
    return client.load(file_tools_path)


@pytest.fixture(scope="module")
def run(tools):
    def run(name, code, workspace=None):
        result = tools.call(name, {"code": code}, workspace=workspace)
        assert result.ok, result.error
        return result

    return run


def stored(workspace):
    return {path: workspace.read(path).decode() for path in workspace.list()}


def test_any_file_survives_the_way_in_and_out(client, run, tmp_path):
    workspace = client.workspace([make_tree(tmp_path / "in", ODD_TREE)])

    result = run("writer", "os.system('in/run.sh'); os.rename('in', 'moved')", workspace)
    workspace.download(tmp_path / "out")

    assert result.stdout == "ran\n"
    assert read_tree(tmp_path / "out/moved") == ODD_TREE
    assert {file.path for file in result.files if file.change == "added"} == set(workspace.list())
    assert workspace.read("moved/d/not utf-8 \\xff") == b"odder name"


@pytest.mark.slow
def test_a_call_whose_files_are_damaged_is_not_run_again(start_stack, file_tools_path, tmp_path):
    stack = start_stack(env={"TOOLCELL_STORE": str(tmp_path / "store")}, orchestrators=0)
    with Client(settings=stack.settings()) as client:
        workspace = client.workspace(START)
        for path in (tmp_path / "store").glob("workspaces-*/**/[0-9]*-*"):
            path.write_bytes(b"spoilt")

        result = client.load(file_tools_path).call("reader", {"code": READ_ALL}, workspace=workspace)

    assert (result.attempts, "damaged" in result.error.message) == (1, True)


def test_a_result_lists_the_files_that_changed(client, run):
    code = "Path('kept').write_text('123'); os.remove('d/inner'); Path('d/new').write_text('12')"
    files = run("writer", code, client.workspace(START | {"same": "3"})).files
    assert [(file.path, file.change, file.size) for file in files] == [
        ("d/inner", "deleted", 0),
        ("d/new", "added", 2),
        ("kept", "modified", 3),
    ]


@pytest.mark.parametrize(
    ("name", "ending", "kind"),
    [
        ("writer", "raise ValueError", "exception"),
        ("writer", "raise ToolFailure('no')", "failed"),
        ("writer", "os._exit(3)", "crashed"),
        ("hasty_writer", "time.sleep(60)", "timeout"),
        ("writer", "for name in 'ab': Path(name).touch(); os.truncate(name, 60 << 20)", "output_too_large"),
    ],
)
def test_a_call_that_fails_leaves_the_workspace_as_it_was(client, tools, run, name, ending, kind):
    workspace = client.workspace(START)

    result = tools.call(name, {"code": VANDALISE + ending}, workspace=workspace)

    assert (result.error.kind, result.files) == (kind, ())
    assert stored(workspace) == run("writer", READ_ALL, workspace).output == START


def test_a_full_disk_fails_inside_the_tool(client, tools):
    code = "for number in range(99): Path(str(number)).write_bytes(bytes(1 << 20))"
    error = tools.call("writer", {"code": code}, workspace=client.workspace()).error
    assert (error.kind, "No space left" in error.model_dump_json()) == ("exception", True)


def test_a_reader_cannot_write(client, run):
    code = f"""{READ_ALL}
for write in (
    lambda: Path("kept").write_text(""), Path("new").touch, Path("d/new").touch, Path("kept").unlink,
    lambda: os.chmod("kept", 0o666), lambda: os.utime("kept"), lambda: os.rename("d", "e"),
):
    try:
        result["written"] = write()
    except PermissionError:
        pass
"""
    assert run("reader", code, client.workspace(START)).output == START


def test_a_tool_that_did_not_ask_sees_no_workspace(client, run):
    code = "result = os.listdir() + [str(path) for path in Path('/workspace').rglob('*')]"
    assert run("outsider", code, client.workspace(START)).output == []


@pytest.mark.parametrize("name", ["writer", "reader"])
def test_one_workspace_leaves_no_trace_for_the_next(client, run, name):
    leave = """
import fcntl, struct
result = os.stat(".").st_mode
acl = struct.pack("<I" + "HHi" * 3, 2, 1, 7, -1, 4, 7, -1, 32, 7, -1)
for mark in (
    lambda: Path("secret").write_text("s"), lambda: os.setxattr("kept", "user.mark", b"s"),
    lambda: os.setxattr(".", "user.mark", b"s"), lambda: os.utime(".", (7, 7)), lambda: os.chmod(".", 0o3777),
    lambda: os.setxattr(".", "system.posix_acl_default", acl),
    lambda: fcntl.ioctl(os.open(".", os.O_RDONLY), 0x40086602, struct.pack("l", 0x40)),  # chattr +d
):
    try:
        mark()
    except OSError:
        pass
"""
    look = """
import contextlib, fcntl
with contextlib.suppress(OSError):
    assert not any(fcntl.ioctl(os.open(".", os.O_RDONLY), 0x80086601, bytes(8)))  # lsattr
assert ROOT_AT_IMPORT.st_mtime > 7 and (ROOT_AT_IMPORT.st_uid, ROOT_AT_IMPORT.st_mode) == (0, 0o40700)
result = [SEEN_AT_IMPORT, os.listdir(), os.listxattr('.'), os.stat('.').st_mode]
"""
    mode = run(name, leave, client.workspace(START)).output
    assert run(name, look, client.workspace({"own": ""})).output == [[], ["own"], [], mode]
    assert run(name, look).output == [[], [], [], mode]


def test_only_content_permissions_and_the_time_last(client, run):
    workspace = client.workspace()
    leave = """
Path("a").write_text("1"); os.link("a", "b"); os.chmod("a", 0o4700); os.utime("a", (7, 7))
os.mkfifo("pipe"); os.symlink("/proc/self/environ", "out"); os.symlink("/workspace/a", "in")
"""
    look = "result = [sorted(os.listdir()), os.readlink('in'), *(os.stat('b')[field] for field in (0, 3, 8))]"
    run("writer", leave, workspace)
    assert run("writer", look, workspace).output == [["a", "b", "in"], "a", 0o100700, 1, 7]


def test_extended_attributes_do_not_stay_in_a_warm_sandbox(client, run):
    workspace = client.workspace(START)
    mark = "import contextlib\nwith contextlib.suppress(OSError): os.setxattr('kept', 'user.mark', b's')"
    run("writer", mark, workspace)
    assert run("writer", "result = os.listxattr('kept')", workspace).output == []


def test_an_unchanged_file_stays_in_the_sandbox_and_a_mapped_write_is_seen(client, run):
    workspace = client.workspace({"data": "1"})
    look = "result = [Path('data').read_text(), os.stat('data').st_ino, os.stat('data').st_ctime_ns]"
    assert run("writer", look, workspace).output == run("writer", look, workspace).output

    run("writer", "import mmap; view = mmap.mmap(os.open('data', os.O_RDWR), 0); view[0] += 1", workspace)
    assert workspace.read("data") == b"2"


def test_two_writers_in_one_batch_both_land_and_a_later_reader_sees_them(client, tools):
    batch = [("writer", {"code": f"open('log', 'a').write('{n}'); Path('{n}').touch()"}) for n in "ab"]
    model = ScriptedModel([*batch, ("reader", {"code": READ_ALL})], "{{result}}")

    job = client.submit(Agent(model, tools=[tools]), "Write.")

    assert json.loads(job.result().text) == stored(job.files) == {"a": "", "b": "", "log": "ab"}


def test_direct_calls_that_overlap_all_land(client, run):
    workspace = client.workspace(START)
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(lambda n: run("writer", f"time.sleep(0.02); Path('{n}').touch()", workspace), "wxyz")
        )
    assert workspace.list() == ["d/inner", "kept", *"wxyz"]


def test_a_follow_up_starts_from_the_earlier_files_and_does_not_change_them(client, tools):
    agent = Agent(ScriptedModel(("writer", {"code": "open('log', 'a').write('x')"}), "Done."), tools=[tools])
    first = client.submit(agent, "One.", files={"a": "1"})
    first.result()
    second = client.submit(agent, "Two.", files={"b": "2"}, after=first)
    second.result()
    assert stored(first.files) == {"a": "1", "log": "x"}
    assert stored(second.files) == {"a": "1", "b": "2", "log": "xx"}


def test_another_tenant_cannot_open_a_workspace(stack, client):
    with pytest.raises(NotFoundError):
        stack.client(tenant="stranger").workspace(id=client.workspace(START).id)


def test_the_async_client_reads_files_too(stack, tmp_path):
    async def use():
        async with AsyncClient(settings=stack.settings()) as client:
            workspace = await client.workspace({"a": b"1", "empty": b""})
            assert await workspace.download(tmp_path) == await workspace.list() == ["a", "empty"]
            assert [await workspace.read("./a"), await workspace.read("empty")] == [b"1", b""]
            with pytest.raises(NotFoundError, match="no file 'b'"):
                await workspace.read("b")

    asyncio.run(use())


def test_a_worker_that_cannot_see_the_store_says_so(stack, tools, tmp_path):
    with Client(settings=stack.settings(store=str(tmp_path))) as elsewhere:
        error = tools.call("reader", {"code": ""}, workspace=elsewhere.workspace(START)).error
    assert (error.kind, "TOOLCELL_STORE" in error.message) == ("unavailable", True)


def test_the_command_line_lists_prints_and_saves_a_jobs_files(stack, client, tmp_path):
    binary = bytes(range(256))
    job = client.submit(Agent(ScriptedModel("Hello.")), "Hi.", files={"a b": binary, "\x1b[2J": b""})

    listed = stack.cli("files", job.id, "--out", tmp_path / "out").stdout
    command = [sys.executable, "-m", "toolcell", "files", job.id, "a b"]

    assert listed.split() == ["0", "\\x1b[2J", "256", "a", "b"]
    assert read_tree(tmp_path / "out") == {"a b": binary, "\x1b[2J": b""}
    assert subprocess.check_output(command, env=stack.env) == binary
    assert json.loads(stack.cli("files", job.id, "--json").stdout)[1]["size"] == 256


@pytest.mark.parametrize("writer", ["call", "session", "later job"])
def test_a_download_keeps_what_the_user_changed_since_the_upload(client, tools, tmp_path, writer):
    for name in "ab":
        (tmp_path / name).write_text("old")
    files, code = {"": tmp_path}, "for name in 'ab': open(name, 'w').write('new')"
    if writer == "session":
        with client.session(files=files) as session:
            assert session.run_shell("printf new | tee a b").ok
        workspace = session.files
    else:
        tools.call("writer", {"code": code}, workspace=(workspace := client.workspace(files)))
    if writer == "later job":
        first = client.submit(Agent(ScriptedModel("Hello.")), "Hi.", files=workspace)
        first.result()
        workspace = client.submit(Agent(ScriptedModel("Hello.")), "Hi.", after=first, files={"c": ""}).files
    else:
        workspace.write("c", "")
    (tmp_path / "a").write_text("mine")
    workspace.download(tmp_path)

    assert read_tree(tmp_path) == {"a": b"mine", "a.from-workspace": b"new", "b": b"new", "c": b""}


def test_a_command_that_cannot_save_its_files_says_how_to_get_them(stack, file_tools_path, tmp_path):
    (tmp_path / "d").symlink_to(tmp_path)
    arguments = json.dumps({"code": "import os; os.mkdir('d'); open('d/x', 'w').close()"})
    done = stack.cli("call", file_tools_path, "writer", arguments, "--out", tmp_path)

    id = done.stderr.partition("toolcell files ")[2].split()[0]
    assert (done.returncode, stack.client().workspace(id=id).list()) == (2, ["d/x"])


def test_files_follow_calls_from_container_to_container(client, file_tools_path):
    tools, workspace = client.load(file_tools_path, isolation="container"), client.workspace(START)
    tools.call("writer", {"code": VANDALISE}, workspace=workspace)
    assert tools.call("writer", {"code": READ_ALL}, workspace=workspace).output == {
        "kept": "spoilt",
        "new": "",
    }


@pytest.mark.slow
def test_writes_are_atomic_under_gvisor(engine, start_stack, file_tools_path, tmp_path):
    if "runsc" not in engine.info()["Runtimes"]:
        missing("Docker has no runtime named runsc.")
    client = start_stack(env={"TOOLCELL_RUNTIME": "runsc"}, orchestrators=0).client()
    workspace = client.workspace([make_tree(tmp_path / "in", ODD_TREE)])
    call = partial(client.load(file_tools_path).call, "writer", workspace=workspace)
    mapped_write = "import mmap; view = mmap.mmap(os.open('in/.hidden', os.O_RDWR), 0); view[0] -= 32\n"

    assert call({"code": f"{mapped_write}os.rmdir('in/empty folder'); 1 / 0"}).error.kind == "exception"
    assert [file.path for file in call({"code": mapped_write}).files] == ["in/.hidden"]
    assert call({"code": "os.rename('in', 'moved')"}).ok

    workspace.download(tmp_path / "out")
    assert read_tree(tmp_path / "out/moved") == ODD_TREE | {".hidden": b"Hidden"}


def test_a_caller_can_write_and_remove_files(client, run):
    workspace = client.workspace(START)
    run("writer", "os.chmod('kept', 0o700); os.symlink('kept', 'link'); os.symlink('d', 'e')", workspace)
    workspace.write("link", "é")
    workspace.write("./e/new/file", b"3")
    assert (workspace.read("kept"), workspace.read("d/new/file")) == ("é".encode(), b"3")
    assert run("writer", "result = os.stat('kept').st_mode & 0o777", workspace).output == 0o700

    workspace.write("dd", "")
    workspace.write("\udcff", "")
    for path in ("link", "d", "e", "\udcff"):
        workspace.remove(path)
    assert workspace.list() == ["dd", "kept"]


def test_a_folder_whose_name_starts_with_a_tilde_takes_a_download(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.workspace({"a": "1"}).download("~no-such-user")
    assert (tmp_path / "~no-such-user/a").read_text() == "1"


def test_a_write_or_a_removal_that_makes_no_sense_changes_nothing(client):
    workspace = client.workspace(START)
    for path, data, words in [
        ("d", "", "is a folder"),
        ("kept/a", "", "is a file"),
        ("../a", "", "relative path"),
        ("/tmp/a", "", "relative path"),
        ("a", 1, "bytes, text or"),
    ]:
        with pytest.raises(UsageError, match=words):
            workspace.write(path, data)
    with pytest.raises(NotFoundError, match="no file 'kep'"):
        workspace.remove("kep")
    with pytest.raises(UsageError, match="relative path"):
        workspace.remove(".")
    workspace.write("a", "3")
    assert stored(workspace) == START | {"a": "3"}


def test_a_deleted_workspace_is_gone(client):
    workspace = client.workspace(START)
    workspace.delete()
    workspace.delete()
    for use in (workspace.list, partial(workspace.write, "a", "")):
        with pytest.raises(NotFoundError):
            use()


def test_deleting_a_finished_jobs_workspace_leaves_it_empty(client):
    job = client.submit(Agent(ScriptedModel("Done.")), "Go.", files=START)
    job.result()
    job.files.delete()
    assert job.files.list() == []
