"""A session's files, which are stored while its processes run."""

import asyncio
import io

import pytest

from tests.support.components import missing
from tests.support.sessions import printed
from toolcell import AsyncClient, NotFoundError, UnavailableError, UsageError
from toolcell.client import session_files


@pytest.fixture(scope="module", params=["runc", pytest.param("gvisor", marks=pytest.mark.slow)])
def client(request, engine, start_module_stack):
    if request.param == "runc":
        return request.getfixturevalue("stack").client()
    if "runsc" not in engine.info()["Runtimes"]:
        missing("gVisor is not registered with Docker as `runsc`.")
    return start_module_stack(env={"TOOLCELL_RUNTIME": "runsc"}, orchestrators=0).client()


def changes(result):
    return {file.path: file.change for file in result.files}


@pytest.fixture
def small_session(client):
    with client.session(disk="16MB") as session:
        yield session


def test_a_background_process_writes_on_through_uploads_and_commits(client, session):
    printed(session.run_shell("mkfifo orders; (exec 3>log 4<>orders; cat <&4 >&3) >/dev/null 2>&1 &"))
    for line in ("one", "two"):
        client.workspace(id=session.id).write("next", f"{line}\n")
        result = session.run_shell(f"cat next >orders; until grep -q {line} log; do sleep 0.01; done")
        assert result.notices == ()

    assert session.files.read("log") == b"one\ntwo\n"
    assert session.files.list() == ["log", "next"]
    assert session.run_shell("cat next").files == ()


def test_modes_links_and_a_virtual_environment_work_in_another_sandbox(session):
    printed(
        session.run_shell(
            "python -m venv --without-pip venv && echo kept >/tmp/note && ln -s /tmp/note note"
            " && ln -s /proc/self/environ environ && ln -s /var/run run && ln -s loop loop"
            " && mkdir shut && echo inside >shut/file && chmod 000 shut/file shut"
        )
    )

    assert session.files.read("shut/file") == b"inside\n"
    assert {"loop", "note", "environ", "run"} & set(session.files.list()) == {"loop"}
    with session.fork() as fork:
        look = "venv/bin/python -c 'import sys; print(sys.prefix)'; cat note; readlink run"
        look += "; find shut -prune -printf '%m %u'"
        assert printed(fork.run_shell(look)) == "/workspace/venv\nkept\n/var/run\n0 nobody"


def test_an_upload_is_not_written_through_a_link_that_took_a_folders_place(client, small_session):
    printed(small_session.run_shell("mkdir data /tmp/elsewhere"))
    # While the folder is past its limit, the worker does not hear of the link.
    printed(small_session.run_shell("truncate -s 10M a b && rmdir data && ln -s /tmp/elsewhere data"))
    client.workspace(id=small_session.id).write("data/file", "uploaded")

    assert printed(small_session.run_shell("rm a b; find /tmp/elsewhere -type f")) == ""
    assert printed(small_session.run_shell("cat data/file; find /tmp/elsewhere -type f")) == "uploaded"


def test_a_session_past_its_disk_says_so_and_recovers(small_session):
    result = small_session.run_shell("echo 1 >kept; truncate -s 10M sparse1 sparse2")

    assert "The changes to /workspace are not saved yet" in result.for_model()
    assert changes(small_session.run_shell("rm sparse*")) == {"kept": "added"}


def test_a_file_tool_that_finds_the_disk_full_leaves_the_file_as_it_was(small_session):
    printed(small_session.run_shell("(echo start; seq 5000) >text; cat /dev/zero >fill 2>/dev/null; true"))
    before, long = small_session.files.read("text"), "x" * 50_000

    for name, more in [("edit_file", {"old": "start", "new": long}), ("write_file", {"content": long})]:
        assert "No space left" in small_session.tools.call(name, {"path": "text", **more}).error.message
        assert small_session.files.read("text") == before
    for content in ("shorter", ""):
        assert small_session.tools.call("write_file", {"path": "text", "content": content}).ok
        assert small_session.files.read("text") == content.encode()


def test_an_upload_that_finds_the_disk_full_is_kept_and_arrives_once_there_is_room(client, small_session):
    hold = "import tempfile; held = tempfile.TemporaryFile(dir='.'); held.write(bytes(12_000_000))"
    printed(small_session.run_python(hold))
    client.workspace(id=small_session.id).write("upload", bytes(8_000_000))

    result = small_session.run_python("held.close()")

    assert "Could not write 'upload' in the session: No space left on device" in result.for_model()
    assert len(small_session.files.read("upload")) == 8_000_000
    assert printed(small_session.run_shell("ls -A; wc -c <upload")) == "upload\n8000000\n"


def test_files_that_cannot_be_saved_are_not_passed_off_as_current(client, small_session, tmp_path):
    files = small_session.files
    printed(small_session.run_shell("echo old >out; truncate -s 10M a"))
    printed(small_session.run_shell("ln a b; echo new >out"))

    for act in (
        lambda: files.read("out"),
        lambda: files.write("note", "text"),
        lambda: files.download(tmp_path),
        lambda: files.remove("b"),
        lambda: client.workspace(files),
    ):
        with pytest.raises(UnavailableError, match=r"not saved yet.* the session has a disk of 16 MB"):
            act()
    assert files.read("/workspace/out") == b"new\n"

    files.remove("a")
    assert (files.read("out"), files.list()) == (b"new\n", ["b", "note", "out"])


def test_closing_says_so_if_changes_are_lost(client):
    with (
        pytest.raises(UnavailableError, match=r"closed, and .* lost"),
        client.session(disk="16MB") as session,
    ):
        printed(session.run_shell("truncate -s 10M a b"))
    with pytest.raises(NotFoundError):
        client.session(id=session.id)


def test_lost_changes_do_not_hide_the_exception_that_ends_a_block(client, caplog):
    with pytest.raises(KeyboardInterrupt), client.session(disk="16MB") as session:
        printed(session.run_shell("truncate -s 10M a b"))
        raise KeyboardInterrupt
    assert "are lost" in caplog.text


def test_a_session_closes_though_it_has_no_room_for_another_call(stack, monkeypatch):
    monkeypatch.setattr(session_files, "_PATIENCE_SECONDS", 0.1)

    async def close_when_full():
        async with AsyncClient(settings=stack.settings()) as client:
            session = await client.session()
            calls = [asyncio.create_task(session.run_shell("sleep 15")) for _ in range(16)]
            await asyncio.sleep(0)  # Tasks submit in the order in which they came.
            await session.close()
            return await asyncio.gather(*calls)

    assert [result.error and result.error.kind for result in asyncio.run(close_when_full())] == [
        "cancelled"
    ] * 16


@pytest.mark.parametrize("path", ["new/", "/workspace/new/", "/tmp/new/."])
def test_a_path_that_names_a_folder_is_not_written_as_a_file(shared_session, path):
    with pytest.raises(UsageError, match="folder"):
        shared_session.files.write(path, "text")
    assert shared_session.files.list() == []


def test_an_interrupted_write_leaves_nothing(shared_session):
    class Interrupted(io.BytesIO):
        def read(self, size):
            if self.tell() >= 2 * session_files.PIECE_BYTES:
                raise KeyboardInterrupt
            return super().read(size)

    with pytest.raises(KeyboardInterrupt):
        shared_session.files.write("/workspace/large", Interrupted(bytes(3 * session_files.PIECE_BYTES)))
    assert shared_session.files.list() == []
