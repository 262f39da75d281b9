"""The sync of a session's folders. The test itself plays the tool, which is never stopped."""

import errno
import mmap
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.live_folders import Session, read_folder, read_manifest
from tests.support.trees import ODD_TREE, make_tree
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.layout import TOOL_UID
from toolcell_proto.wire.records import Op, Record, RecordWriter
from toolcell_runner.workspace import inotify, tree
from toolcell_runtime.store import collect_garbage
from toolcell_runtime.store.manifest import Entry, Manifest, load_manifest, save_manifest
from toolcell_workers.workspace import LiveMirror

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="A sandbox's half runs only on Linux.")


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if os.geteuid():
        monkeypatch.setattr(os, "chown", lambda *_, **__: None)
        monkeypatch.setattr(os, "fchown", lambda *_: None)
    # On tmpfs, like a real workspace: it treats timestamps differently from a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def start(folder):
    with ExitStack() as sessions:

        def start(*arguments, **options):
            session = sessions.enter_context(closing(Session(folder, *arguments, **options)))
            session.pull()
            return session

        yield start


@pytest.fixture
def session(start):
    return start()


def write(path, data, flags):
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | flags, 0o644)
    os.write(file, data)
    os.close(file)


ACTIONS = [
    lambda path, _: write(path, os.urandom(4), os.O_TRUNC),
    lambda path, _: write(path, os.urandom(4), os.O_APPEND),
    lambda path, _: path.mkdir(parents=True),
    lambda path, _: path.mkdir(parents=True),
    lambda path, _: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    lambda path, other: path.rename(other),
    lambda path, other: path.symlink_to(other.name),
    lambda path, other: os.link(other, path, follow_symlinks=False),
    lambda path, other: path.chmod(0o700 if other.name == "a" else 0o755),
    lambda path, _: os.mkfifo(path),
]


def some_path(chance):
    return "/".join(chance.choices("abc", k=chance.randint(1, 3)))


def act(root, chance):
    with suppress(OSError):
        chance.choice(ACTIONS)(root / some_path(chance), root / some_path(chance))


def assert_in_step(session):
    held = session.mirror.manifest
    assert read_manifest(session.store, held) == read_folder(session.root)
    for path, entry in held.entries.items():
        assert entry.kind == "link" or entry.mode == (session.root / path).lstat().st_mode & 0o777


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_the_store_and_the_folder_agree_once_everyone_is_quiet(start, is_concurrent):
    for seed in range(25):
        chance, session, stop = random.Random(seed), start(), threading.Event()

        def keep_acting(root=session.root, chance=random.Random(-seed), stop=stop):  # noqa: B008
            while is_concurrent and not stop.wait(0.0001):  # A thread that never waits starves the rest.
                act(root, chance)

        tool = threading.Thread(target=keep_acting)
        tool.start()
        try:
            for _ in range(40):
                for _ in range(chance.randrange(4)):
                    act(session.root, chance)
                step = chance.choice(["upload", "delete", "pull", "commit", "commit"])
                if step == "upload":
                    session.ledger.upload({some_path(chance): os.urandom(4)})
                elif step == "delete":
                    session.ledger.delete(some_path(chance))
                elif step == "pull":
                    session.pull()
                else:
                    session.commit()
                    if not is_concurrent and not session.folder.has_changes():
                        assert_in_step(session)
        finally:
            stop.set()
            tool.join()
        for pipe in [path for path in session.root.rglob("*") if path.is_fifo()]:
            pipe.unlink(missing_ok=True)  # A folder that holds one cannot give way to another's file.
        session.pull()
        session.commit()
        assert_in_step(session)
        assert session.ledger.files() == read_folder(session.root), seed
        assert session.commit() is None


def changes(collected):
    return {file.path: file.change for file in collected.files}


def once(action):
    actions = [action]
    return lambda: actions and actions.pop()()


def after_looking_at(monkeypatch, name, action):
    """The tool acts just after the scan has seen this entry."""
    look, action = tree.look, once(action)

    def look_and_act(folder, each):
        entry = look(folder, each)
        if each == name:
            action()
        return entry

    monkeypatch.setattr(tree, "look", look_and_act)


def test_every_kind_of_entry_reaches_another_sandbox_and_is_the_tools_own(session, start):
    make_tree(session.root, ODD_TREE)
    session.commit()
    woken = start(session.ledger)
    assert read_folder(woken.root) == read_folder(session.root)
    assert os.geteuid() or {path.lstat().st_uid for path in woken.root.rglob("*")} == {TOOL_UID}


def test_its_own_writes_are_no_changes_however_many(session):
    session.ledger.upload({f"d/{number}": b"" for number in range(4000)})  # More events than inotify queues.
    session.pull()
    assert not session.folder.has_changes()
    session.ledger.delete("d")
    session.pull()
    assert not session.folder.has_changes()
    assert read_folder(session.root) == {}


def test_only_what_changed_is_looked_at_and_sent(session, monkeypatch):
    session.ledger.upload({"large": bytes(MB), "d/small": b"1"})
    session.pull()
    session.moved_bytes, reads = 0, session.ledger.reads
    after_looking_at(monkeypatch, b"large", lambda: session.root.joinpath("looked").touch())
    (session.root / "d/small").write_bytes(b"2")
    assert changes(session.commit()) == {"d/small": "modified"}
    session.pull()
    assert session.moved_bytes < 1000
    assert session.ledger.reads == reads
    assert not session.folder.has_changes()


def test_a_write_during_a_fill_is_not_taken_for_part_of_it(session, monkeypatch):
    rename = os.rename

    def rename_and_write(*names, **folders):
        rename(*names, **folders)
        before = (session.root / "file").stat()
        (session.root / "file").write_bytes(b"tool")
        os.utime(session.root / "file", ns=(before.st_atime_ns, before.st_mtime_ns))

    session.ledger.upload({"file": b"user"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_and_write)
        session.pull()
    assert session.folder.has_changes()
    session.commit()
    assert session.ledger.files() == {"file": b"tool"}


def test_the_main_thread_is_free_while_a_report_waits_to_be_sent(session):
    seen = []
    session.on_payload = lambda: seen.append((threading.current_thread(), session.folder.has_changes()))
    (session.root / "large").write_bytes(bytes(3 * MB))
    session.commit()
    thread, has_changes = seen[1]
    assert thread is not threading.current_thread()
    assert has_changes


@pytest.mark.parametrize("doubt", ["no inotify", "overflow"])
def test_changes_are_found_when_inotify_cannot_tell(start, monkeypatch, doubt):
    if doubt == "no inotify":
        exhausted = SimpleNamespace(inotify_init1=lambda *_: -1, inotify_add_watch=lambda *_: -1)
        monkeypatch.setattr(inotify.ctypes, "CDLL", lambda _: exhausted)
    session = start()
    make_tree(session.root, {"a": b"", "b": b"", "file": b"1"})
    session.commit()
    if doubt == "overflow":
        for number in range(20_000):  # By default, Linux queues 16,384 events.
            (session.root / "ab"[number % 2]).chmod(0o644)
    (session.root / "file").write_bytes(b"2")
    assert changes(session.commit())["file"] == "modified"


def test_a_write_through_a_memory_map_is_found_when_it_closes_or_by_a_thorough_commit(session):
    (session.root / "file").write_bytes(b"1")
    with (session.root / "file").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] += 1
        session.commit()
        mapped[0] += 1
        session.workspace.commit(thorough=True)
        assert session.ledger.files() == {"file": b"3"}
        mapped[0] += 1
    session.commit()
    assert session.ledger.files() == {"file": b"4"}


@pytest.mark.parametrize("clue", ["its other name", "its recent time"])
def test_a_write_that_leaves_a_files_times_alone_is_found_by(session, monkeypatch, clue):
    one, two = session.root / "one", session.root / "two"
    one.write_bytes(b"1")
    os.link(one, two)
    age_ns = 0 if clue == "its recent time" else 10**9
    monkeypatch.setattr(time, "time_ns", lambda: one.stat().st_mtime_ns + age_ns)
    with two.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] += 1
        session.commit()
        mapped[0] += 1
        if clue == "its recent time":
            (session.root / "new").touch()
            (session.root / "new").unlink()
            session.commit()
            assert session.ledger.files()["one"] == b"3"
    session.commit()
    assert session.ledger.files() == {"one": b"3", "two": b"3"}


def test_hard_links_and_pipes_stay_and_a_write_shows_under_every_name(session):
    (session.root / "one").write_bytes(b"1")
    os.link(session.root / "one", session.root / "two")
    os.mkfifo(session.root / "pipe")
    assert session.commit().notices == ()
    (session.root / "two").write_bytes(b"2")
    session.commit()
    assert session.ledger.files() == {"one": b"2", "two": b"2"}
    assert (session.root / "one").stat().st_nlink == 2
    assert session.mirror.dropped == {"pipe"}
    (session.root / "pipe").unlink()
    session.commit()
    assert session.mirror.dropped == set()


@pytest.mark.parametrize(("name", "depth", "kept"), [("d", 103, 100), ("d" * 250, 20, 15)])
def test_what_is_too_deep_for_the_store_is_dropped_and_the_rest_kept(session, monkeypatch, name, depth, kept):
    with monkeypatch.context() as patch:
        patch.chdir(session.root)
        for _ in range(depth):
            Path(name).mkdir()
            os.chdir(name)
    session.commit()
    assert len(session.ledger.files()) == kept
    assert session.mirror.dropped == {"/".join([name] * (kept + 1))}


@pytest.mark.parametrize("swap", ["nothing", "pipe", "link", "linked folder"])
def test_a_file_swapped_after_the_scan_is_not_read(session, folder, monkeypatch, swap):
    outside = make_tree(folder / "outside", {"file": b"secret"})
    session.ledger.upload({"d/file": b"old"})
    session.pull()
    file = session.root / "d/file"

    def swap_it():
        file.unlink()
        if swap == "pipe":
            os.mkfifo(file)
        elif swap == "link":
            file.symlink_to(outside / "file")
        elif swap == "linked folder":
            file.parent.rmdir()
            file.parent.symlink_to(outside)

    file.write_bytes(b"new")
    after_looking_at(monkeypatch, b"file", swap_it)
    session.commit()
    assert session.ledger.files() == {"d": None, "d/file": b"old"}
    assert session.workspace.is_behind
    session.commit()
    assert_in_step(session)


def test_a_folder_swapped_for_a_file_after_its_events_were_read_leaves_a_sound_tree(session, monkeypatch):
    session.ledger.upload({"d/e/file": b"1", "other": b"1"})
    session.pull()
    (session.root / "d/e").chmod(0o700)
    walk = tree.Tree._walk
    swap = once(lambda: (shutil.rmtree(session.root / "d/e"), (session.root / "d/e").touch()))
    monkeypatch.setattr(tree.Tree, "_walk", lambda *arguments: (swap(), walk(*arguments))[1])
    session.commit()
    assert session.ledger.files() == {"d": None, "d/e": b"", "other": b"1"}


def test_nothing_is_written_or_removed_through_a_link(session, folder):
    outside = make_tree(folder / "outside", {"old": b"1", "gone": b"1"})
    session.ledger.upload({"d/old": b"1", "d/gone": b"1", "file": b"1"})
    session.pull()
    shutil.rmtree(session.root / "d")
    (session.root / "file").unlink()
    make_tree(session.root, {"d": str(outside), "file": str(outside / "old")})
    session.ledger.upload({"d/old": b"2", "d/new/file": b"2", "file": b"2"})
    session.ledger.delete("d/gone")
    with pytest.raises(UsageError, match=r"Could not write 'd/new', 'd/new/file', 'd/old'"):
        session.mirror.apply(load_manifest(session.store, session.ledger.head))
    assert read_folder(outside) == {"old": b"1", "gone": b"1"}
    session.mirror.collect()
    assert_in_step(session)


@pytest.mark.parametrize(
    ("size", "first_stored"), [(MB, b"old"), (4 * MB, b"x" * 3 * MB)], ids=["shrinks", "grows"]
)
def test_a_file_that_changes_size_while_it_is_read_is_never_padded(session, size, first_stored):
    session.ledger.upload({"file": b"old"})
    session.pull()
    (session.root / "file").write_bytes(b"x" * 3 * MB)
    main, resize = threading.current_thread(), once(lambda: os.truncate(session.root / "file", size))
    session.on_payload = lambda: threading.current_thread() is main or resize()
    session.commit()
    assert session.ledger.files() == {"file": first_stored}
    session.commit()
    assert len(session.ledger.files()["file"]) == size


def test_a_folder_that_cannot_be_listed_does_not_count_as_emptied(session, monkeypatch):
    session.ledger.upload({"d/file": b"1"})
    session.pull()
    (session.root / "d").rename(session.root / "e")
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", failing(OSError(errno.EMFILE, "")))
        assert "Too many open files" in session.commit().notices[0]
    assert changes(session.commit()) == {"d/file": "deleted", "e/file": "added"}


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_file_that_found_the_disk_full_is_not_lost_and_arrives_later(session, monkeypatch):
    session.ledger.upload({"edited": b"1"})
    session.pull()
    session.ledger.upload({"edited": b"2", "added": b"2"})
    (session.root / "own").write_bytes(b"3")
    expected = {"edited": b"2", "added": b"2", "own": b"3"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", failing(OSError(errno.ENOSPC, "")))
        session.pull()
        collected = session.commit()
        assert session.commit().files == ()
    assert changes(collected) == {"own": "added"}
    assert "'added', 'edited' in the session: No space left on device" in collected.notices[0]
    assert session.ledger.files() == expected
    assert read_folder(session.root) == {"own": b"3"}
    session.pull()
    assert session.commit().notices == ()
    assert read_folder(session.root) == session.ledger.files() == expected


@pytest.mark.parametrize(("excess", "notice"), [("sparse", "has a disk of 8 MB"), ("many", "holds at most")])
def test_a_session_lives_through_a_limit_and_recovers(session, monkeypatch, excess, notice):
    for module in ("toolcell_workers.workspace.live", "toolcell_runtime.store.manifest"):
        monkeypatch.setattr(f"{module}.MAX_ENTRIES", 50)
    make_tree(session.root, {"kept": b"1", "d": None, "d/0": b""})
    if excess == "sparse":
        os.truncate(session.root / "d/0", 2**50)
    else:
        make_tree(session.root, {f"d/{number}": b"" for number in range(1, 60)})
    for _ in range(2):
        assert notice in session.commit().notices[0]
    assert session.moved_bytes < 1000
    session.ledger.upload({"upload": b"2"})
    session.pull()
    shutil.rmtree(session.root / "d")
    assert session.commit().notices == ()
    assert session.ledger.files() == read_folder(session.root) == {"kept": b"1", "upload": b"2"}
    assert not session.workspace.is_behind


def test_a_workspace_that_does_not_fit_is_refused_at_first_and_a_notice_later(session, start):
    session.ledger.upload({"large": bytes(9 * MB)})
    session.pull()
    assert "has a disk of 8 MB" in session.commit().notices[0]
    assert set(session.ledger.files()) == {"large"}
    with pytest.raises(UsageError, match="has a disk of 8 MB"):
        start(session.ledger)


def test_an_outage_of_the_store_in_either_direction_loses_nothing(start, monkeypatch):
    session = start(disk_bytes=64 * MB)
    ours, theirs = os.urandom(21 * MB), os.urandom(9 * MB)
    (session.root / "ours").write_bytes(ours)
    os.utime(session.root / "ours", (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(session.store, "put", failing(UnavailableError("down")))
        with pytest.raises(UnavailableError):
            session.commit()
    session.ledger.upload({"theirs": theirs})
    manifest, get = load_manifest(session.store, session.ledger.head), session.store.get
    last = manifest.locations[manifest.entries["theirs"].digests[-1]].name
    with monkeypatch.context() as patch:
        patch.setattr(session.store, "get", lambda name: get("missing" if name == last else name))
        with pytest.raises(UnavailableError):
            session.pull()
    assert set(read_folder(session.root)) == {"ours"}
    session.pull()
    session.commit()
    assert session.ledger.files() == read_folder(session.root) == {"ours": ours, "theirs": theirs}


def test_others_win_where_both_wrote_and_the_sessions_other_changes_stay(session):
    session.ledger.upload({"both": b"0", "d/old": b"0", "removed here": b"0"})
    session.pull()
    make_tree(session.root, {"both": b"ours", "d/new": b"ours"})
    (session.root / "removed here").unlink()
    session.ledger.upload({"both": b"theirs"})
    session.ledger.delete("d")
    assert changes(session.commit()) == {"d/new": "added", "removed here": "deleted"}
    assert (
        session.ledger.files()
        == read_folder(session.root)
        == {"both": b"theirs", "d": None, "d/new": b"ours"}
    )


def test_an_outdated_hint_takes_nothing_back(session):
    hint = session.ledger.head
    (session.root / "file").write_bytes(b"1")
    session.commit()
    session.workspace.pull(hint)
    assert read_folder(session.root) == {"file": b"1"}


def test_changes_that_waited_for_hours_do_not_rely_on_collected_garbage(session, monkeypatch):
    session.ledger.is_busy = True
    (session.root / "file").write_bytes(b"1")
    assert session.commit().files == ()
    assert session.workspace.is_behind
    for hours in (2, 4):
        monkeypatch.setattr(time, "time", lambda hours=hours: time.time_ns() / 1e9 + hours * 3600)
        collect_garbage(session.store, list, 600)
    session.ledger.is_busy = False
    assert changes(session.commit()) == {"file": "added"}
    assert session.ledger.files() == {"file": b"1"}


SHARED_LINKS = {
    "loop": "loop",
    "ping": "pong",
    "pong": "ping",
    "dangling": "no/such",
    "here": ".",
    "etc": "/etc",
}
PRIVATE_LINKS = {
    "scratch": "/tmp/x",
    "d/environment": "/proc/self/environ",
    "by way of proc": "/proc/self/root/etc",
    "by way of the image": "/var/run",
    "by way of two links": "var/run",
    "by way of many links": "here/" * 50 + "var/run",
    "changed by normalising": "etc/../x",
    "up": "..",
}


@pytest.mark.skipif(not Path("/var/run").is_symlink(), reason="This machine stands in for the image.")
def test_links_that_a_workspace_may_not_hold_stay_in_the_session_and_survive_a_wake(session, start):
    shared = {"d": None, "var": "/var", **SHARED_LINKS}
    make_tree(session.root, shared | PRIVATE_LINKS)
    assert session.commit().notices == ()
    assert session.ledger.files() == shared
    assert read_folder(session.root) == shared | PRIVATE_LINKS

    session.ledger.upload({"scratch": b"taken"})
    session.ledger.delete("d")
    woken = start(session.ledger)
    woken.workspace.restore_links(session.workspace.private_links)
    assert woken.workspace.commit().files == ()
    restored = {path: PRIVATE_LINKS[path] for path in PRIVATE_LINKS.keys() - {"scratch", "d/environment"}}
    assert read_folder(woken.root) == session.ledger.files() | restored
    assert woken.workspace.private_links.keys() == restored.keys()


def test_a_stored_link_is_judged_again_only_when_a_new_one_may_redirect_it(session):
    links = {"python": Entry("link", target="/opt/another/image"), "run": Entry("link", target="var/run")}
    session.ledger.head = save_manifest(session.store, Manifest(links, {}))
    session.pull()
    (session.root / "file").touch()
    assert changes(session.commit()) == {"file": "added"}
    (session.root / "var").symlink_to("/var")
    assert changes(session.commit())["run"] == "deleted"


def test_a_new_link_waits_for_a_stored_one_that_it_could_lead_through(session, monkeypatch):
    (session.root / "run").symlink_to("var/run")
    session.ledger.head = save_manifest(session.store, Manifest({"var": Entry("link", target="/var")}, {}))
    monkeypatch.setattr(os, "symlink", lambda *_, **__: failing(OSError(errno.ENOSPC, ""))())
    session.commit()
    assert session.ledger.files() == {"var": "/var"}


@pytest.mark.parametrize(
    "record", [Record(Op.DROPPED, b"x" * 60_000), Record(Op.DATA, data=bytes(60_000)), Record(Op.EXCESS)]
)
def test_a_report_without_end_is_cut_off(session, record):
    payloads = []
    out = RecordWriter(payloads.append)
    for _ in range(10):
        out.write(record)
    out.flush()
    mirror = LiveMirror(session.store, lambda _: None, lambda: payloads[0], ToolSpec(name="t", disk_bytes=MB))
    with pytest.raises(FrameError):
        mirror.collect()
