import errno
import io
import json
import os
import posixpath
import random
import time
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.trees import ODD_TREE, make_tree, read_tree
from toolcell_proto.errors import NotFoundError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.store import FileStore, collect_garbage, download, garbage, manifest, merge, upload
from toolcell_runtime.store.chunks import CHUNK_BYTES, ChunkWriter, read_chunks
from toolcell_runtime.store.manifest import FOLDER, Entry, Manifest, load_manifest, overlay, save_manifest
from toolcell_runtime.store.objects import MissingObjectError
from toolcell_runtime.store.paths import confine_link, parents

quick = settings(derandomize=True, deadline=None, max_examples=150)
paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
HOUR = 3600


@pytest.fixture
def store(tmp_path):
    return FileStore(str(tmp_path / "the store"))


@pytest.fixture
def pass_hours(monkeypatch):
    def advance(hours):
        later = time.time() + hours * HOUR
        monkeypatch.setattr(time, "time", lambda: later)

    return advance


def contents(store, digest):
    version = load_manifest(store, digest)
    files = [path for path, entry in version.entries.items() if entry.kind == "file"]
    return {path: b"".join(chunks) for path, chunks in version.contents(store, files)}


def without(store, digest, *paths):
    version = load_manifest(store, digest)
    entries = {path: entry for path, entry in version.entries.items() if path not in paths}
    return save_manifest(store, Manifest(entries, version.locations))


def test_every_kind_of_entry_survives_a_round_trip(store, tmp_path):
    make_tree(tmp_path / "in", ODD_TREE)
    os.utime(tmp_path / "in/run.sh", ns=(0, 1_234_567_890_123))

    download(store, load_manifest(store, upload(store, [tmp_path / "in"])), tmp_path / "out")

    assert read_tree(tmp_path / "out/in") == ODD_TREE
    assert (tmp_path / "out/in/run.sh").stat().st_mtime_ns == 1_234_567_890_123


def test_files_are_named_by_path_or_by_mapping(store, tmp_path, monkeypatch):
    monkeypatch.chdir(make_tree(tmp_path / "here", {"sub": None, "sub/a": b"a"}))
    assert contents(store, upload(store, "sub/a")) == {"a": b"a"}
    assert contents(store, upload(store, ["."])) == {"sub/a": b"a"}
    mapping = {"x/bytes": b"b", "text": "é", "copy": tmp_path / "here/sub"}
    assert contents(store, upload(store, mapping)) == {"x/bytes": b"b", "text": "é".encode(), "copy/a": b"a"}


def test_an_upload_lies_on_top_of_an_earlier_version(store):
    earlier = upload(store, {"kept": b"1", "replaced": b"1", "was/folder": b"1"})
    later = upload(store, {"replaced": b"2", "was": b"2"}, earlier)
    assert contents(store, later) == {"kept": b"1", "replaced": b"2", "was": b"2"}
    assert contents(store, earlier)["replaced"] == b"1"


@pytest.mark.parametrize(
    "name", ["", "/a", "../a", "a/../b", "a//b", "a\0", "\ud800", "n" * 256, "d/" * 100 + "f"]
)
def test_a_path_that_is_not_inside_a_workspace_is_refused(store, name):
    with pytest.raises(UsageError, match="workspace"):
        upload(store, {name: b""})


def test_mistakes_in_an_upload_are_named_before_anything_is_stored(store, tmp_path, monkeypatch):
    make_tree(tmp_path, {"a": None, "a/same": b"1", "b": None, "b/same": b"2"})
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setattr(manifest, "MAX_ENTRIES", 5)
    for files, message in [
        ([tmp_path / "a", tmp_path / "gone.csv"], r"gone\.csv: No such file"),
        ([tmp_path / "a/same", tmp_path / "b/same"], "Two files"),
        ([tmp_path / "pipe"], "neither a file nor a folder"),
        ({"a": b"", "a/b": b""}, "both a file and the folder"),
        ({"a": 1}, "must be bytes"),
        ({"a": "\ud800"}, "'a' is not valid Unicode at character 1"),
        (["~no-such-user.csv"], r"~no-such-user\.csv: No such file"),
        ({"a": Path("~no-such-user.csv")}, "No such file"),
        ({"a": io.StringIO("a")}, "open binary file"),
        ([io.BytesIO(b"a")], "by their paths"),
        (io.BytesIO(), "by their paths"),
        (dict.fromkeys("abcdef", b"x"), "at most 5 files"),
    ]:
        with pytest.raises(UsageError, match=message):
            upload(store, files)
    assert not list(store.names())


def test_an_upload_leaves_out_special_files_and_links_that_lead_outside(store, tmp_path, caplog):
    make_tree(tmp_path, {"private": b"x", "in": None, "in/up": "../private", "in/absolute": str(tmp_path)})
    os.mkfifo(tmp_path / "in/pipe")
    assert list(load_manifest(store, upload(store, tmp_path / "in")).entries) == ["in"]
    assert "'in/absolute', 'in/pipe', 'in/up'" in caplog.text


def test_a_manifest_of_the_first_format_still_opens(store, tmp_path):
    entries = {
        "d": ["folder", 0, [], False, 0, ""],
        "d/plain": ["file", 0, [], False, 7, ""],
        "link": ["link", 0, [], False, 0, "run"],
        "run": ["file", 0, [], True, 7, ""],
    }
    digest = store.add(json.dumps({"format": 1, "entries": entries, "chunks": {}, "objects": []}).encode())
    modes = {path: entry.mode for path, entry in load_manifest(store, digest).entries.items()}
    assert modes == {"d": 0o755, "d/plain": 0o644, "link": 0, "run": 0o755}


def test_a_download_makes_no_link_that_leads_outside_by_way_of_one_that_was_there(store, tmp_path):
    out = make_tree(tmp_path / "out", {"mine": str(tmp_path)})
    targets = {"a": "b/x", "b": "c", "c": "mine", "0": "z/mine", "z": ".", "system": "/usr/bin"}
    download(store, Manifest({path: Entry("link", target=to) for path, to in targets.items()}, {}), out)
    assert [path.name for path in out.iterdir() if not path.resolve().is_relative_to(out)] == ["mine"]


def test_a_download_returns_only_what_it_wrote(store, tmp_path):
    version = load_manifest(store, upload(store, {"d/file": b"1"}))
    links = {"inside": Entry("link", target="d/file"), "python": Entry("link", target="/usr/bin/python3")}
    saved = download(store, Manifest({**version.entries, **links}, version.locations), tmp_path / "out")
    assert saved == ["d/file", "inside"]


@pytest.mark.parametrize("ignores_case", [False, True])
def test_names_that_differ_only_in_case_are_all_downloaded(
    store, tmp_path, monkeypatch, caplog, ignores_case
):
    version, out = load_manifest(store, upload(store, {"A.txt": b"1", "a.txt": b"2"})), tmp_path / "out"
    links = {"A.TXT": Entry("link", target="x"), "a.TXT": Entry("link", target="y")}

    def on_lower_case_names(function):
        def lower(path):
            return out / path.name.lower() if getattr(path, "parent", None) == out else path

        return lambda *paths, **options: function(*map(lower, paths), **options)

    for name in ("lstat", "replace", "symlink", "unlink") if ignores_case else ():
        monkeypatch.setattr(os, name, on_lower_case_names(getattr(os, name)))
    for _ in range(2):  # The second replaces the first one's files, and adds none.
        saved = download(store, Manifest({**version.entries, **links}, version.locations), out)

    held = [str(path.readlink()) if path.is_symlink() else path.read_text() for path in out.iterdir()]
    assert (sorted(held), len(saved)) == (["1", "2", "x", "y"], 4)
    assert ("a (2).txt" in saved) == ("saved as 'a (2).txt'" in caplog.text) == ignores_case


def test_a_download_follows_no_link_that_is_already_in_the_folder(store, tmp_path):
    outside = {"file": b"precious"}
    make_tree(tmp_path / "outside", outside)
    out = make_tree(tmp_path / "out", {"file": "../outside/file", "folder": "../outside"})

    download(store, load_manifest(store, upload(store, {"file": b"new"})), out)
    with pytest.raises(UsageError, match="is a link"):
        download(store, load_manifest(store, upload(store, {"folder/file": b"new"})), out)

    assert (out / "file").read_bytes() == b"new"
    assert read_tree(tmp_path / "outside") == outside


@quick
@given(
    st.dictionaries(
        paths, st.lists(st.sampled_from(["a", "b", "..", ".", "", "root"]), min_size=1).map("/".join)
    )
)
def test_no_chain_of_confined_links_leads_outside(tmp_path_factory, links):
    root = tmp_path_factory.mktemp("links").resolve() / "root"
    confined = {path: confine_link(path, target, str(root)) for path, target in links.items()}
    entries = overlay({}, {path: Entry("link", target=target) for path, target in confined.items() if target})
    download(FileStore("unused"), Manifest(entries, {}), root)
    for path in entries:
        assert f"{posixpath.realpath(root / path)}/".startswith(f"{root}/")


def test_reading_by_name_follows_links_and_ends_on_a_loop(store, tmp_path):
    make_tree(
        tmp_path / "w", {"d": None, "d/f": b"abc", "d/up": "..", "alias": "d", "loop": "loop", "\udcff": b"a"}
    )
    version = load_manifest(store, upload(store, tmp_path / "w"))
    assert version.find_file("w/alias/up/alias/f").size == 3
    assert version.find_file("w/\\xff").size == 1
    for path in ("w/loop", "w/d", "w/nothing", "../w/d/f", ""):
        with pytest.raises(NotFoundError):
            version.find_file(path)


@quick
@given(*[st.dictionaries(paths, st.sampled_from([FOLDER, Entry("file", 1), Entry("file", 2)]))] * 2)
def test_an_overlay_is_a_tree_in_which_the_upper_entries_win(under, over):
    under, over = overlay({}, under), overlay({}, over)
    merged = overlay(under, over)
    assert all(merged[parent] == FOLDER for path in merged for parent in parents(path))
    assert merged.items() >= over.items()
    for path in under.keys() - merged.keys():
        assert any(over.get(parent, FOLDER) != FOLDER for parent in parents(path))


def test_a_merge_has_the_files_of_both_manifests(store):
    under, over = upload(store, {"both": b"0", "old/a": b"1"}), upload(store, {"both": b"2", "old/b": b"3"})

    assert contents(store, merge(store, under, over)) == {"both": b"2", "old/a": b"1", "old/b": b"3"}


def test_a_file_has_the_same_digests_however_it_arrives(store):
    data = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)
    with ChunkWriter(store, {}) as writer:
        results = {
            writer.add(data[start : start + step] for start in range(0, len(data), step))
            for step in (999_983, CHUNK_BYTES, len(data))
        }
    ((size, digests),) = results
    assert (size, b"".join(read_chunks(store, writer.locations, digests))) == (len(data), data)


def test_small_files_share_an_object(store):
    upload(store, {f"{number}.txt": b"%d" % number for number in range(1000)})
    assert len(list(store.names())) == 2


def test_moving_a_large_file_needs_little_memory(store, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.writelines(bytes([number]) * MB for number in range(96))
    tracemalloc.start()
    download(store, load_manifest(store, upload(store, tmp_path / "large")), tmp_path / "out")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 40 * MB
    assert (tmp_path / "out/large").stat().st_size == 96 * MB


def test_every_object_is_on_disk_before_its_name_is_known(store, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    upload(store, {"a": b"a"})
    assert synced >= {path.stat().st_ino for path in (tmp_path / "the store").rglob("*")}


def test_a_store_that_is_wrong_broken_or_damaged_says_so(store, tmp_path):
    digest = upload(store, {"a": b"content"})
    with pytest.raises(UnavailableError, match=r"not in the store at .*elsewhere.*TOOLCELL_STORE"):
        load_manifest(FileStore(str(tmp_path / "elsewhere")), digest)
    with pytest.raises(UnavailableError, match="Cannot use the file store at nonsense://host/") as raised:
        upload(FileStore("nonsense://user:hunter2@host/"), {"a": b""})
    assert "hunter2" not in str(raised.value)

    (name,) = set(store.names()) - {digest}
    store.put(name, b"CONTENT")
    with pytest.raises(UnavailableError, match="damaged"):
        contents(store, digest)


def test_what_nothing_refers_to_is_collected_in_two_passes(store, pass_hours):
    dead, live = upload(store, {"dead": b"1"}), upload(store, {"live": b"2"})
    pass_hours(3)
    assert collect_garbage(store, lambda: [live], HOUR) == collect_garbage(store, lambda: [live], HOUR) == 0
    assert contents(store, dead) == {"dead": b"1"}  # A call that began on it can still finish.

    pass_hours(2)
    assert collect_garbage(store, lambda: [live], HOUR) == 2
    assert contents(store, live) == {"live": b"2"}


def test_collection_spares_equal_content_that_is_written_while_it_runs(store, pass_hours):
    upload(store, {"a": b"same"})
    pass_hours(3)
    collect_garbage(store, list, HOUR)
    pass_hours(2)
    uncommitted = []

    def heads_while_a_writer_races():
        uncommitted.append(upload(store, {"a": b"same"}))
        return []

    assert collect_garbage(store, heads_while_a_writer_races, HOUR) == 2
    assert contents(store, uncommitted[0]) == {"a": b"same"}


def test_collection_spares_another_ledgers_files(store, tmp_path, pass_hours):
    other = FileStore(str(tmp_path / "the store"), "other")
    theirs, _ = upload(other, {"a": b"1"}), upload(store, {"a": b"1"})
    deleted = 0
    for _ in range(2):
        pass_hours(3)
        deleted += collect_garbage(store, list, HOUR)
    assert (deleted, contents(other, theirs)) == (2, {"a": b"1"})


def collect_twice(store, pass_hours, *live):
    """Two passes, late enough to mark and then delete all that is unused. Returns how much was deleted."""
    deleted = 0
    for _ in range(2):
        pass_hours(3)
        deleted += collect_garbage(store, lambda: live, HOUR)
    return deleted


def test_a_store_with_no_room_for_the_marks_is_still_collected(store, pass_hours, monkeypatch):
    _, live = upload(store, {"dead": b"1"}), upload(store, {"live": b"2"})
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(UnavailableError, match=r"No space left on device\)\. Make room"):
        store.add(b"3")
    assert collect_twice(store, pass_hours, live) == 2
    assert contents(store, live) == {"live": b"2"}


def test_a_damaged_manifest_keeps_what_it_may_need_and_later_garbage_goes(store, pass_hours, caplog):
    first = upload(store, {"old": b"1"})
    pass_hours(5)
    spoilt = merge(store, first, upload(store, {"new": b"2"}))
    backup = bytes(store.get(spoilt))
    store.put(spoilt, backup[:10])
    pass_hours(5)
    upload(store, {"dead": b"3"})

    assert collect_twice(store, pass_hours, spoilt) == 2
    assert spoilt in caplog.text
    store.put(spoilt, backup)
    assert contents(store, spoilt) == {"old": b"1", "new": b"2"}
    assert collect_twice(store, pass_hours, spoilt) == 2  # The two manifests that were merged.


@pytest.mark.parametrize("error", [UnavailableError, MissingObjectError])
def test_a_manifest_that_cannot_be_read_for_a_while_loses_nothing(store, pass_hours, monkeypatch, error):
    live = upload(store, {"live": b"1"})
    with monkeypatch.context() as patch:
        patch.setattr(garbage, "load_manifest", Mock(side_effect=error("Not now.")))
        assert collect_twice(store, pass_hours, live) == 0
    assert contents(store, live) == {"live": b"1"}


def test_a_manifest_of_another_store_holds_nothing_back(store, tmp_path, pass_hours):
    upload(store, {"dead": b"1"})
    assert collect_twice(store, pass_hours, upload(FileStore(str(tmp_path / "other")), {"a": b"2"})) == 2


@pytest.mark.parametrize(
    "marks", [b"", b"\xff{", b"[]", b'{"at": 0, "names": 7}', b'{"at": 1e99, "names": []}']
)
def test_damaged_marks_are_made_anew(store, pass_hours, marks):
    upload(store, {"dead": b"1"})
    store.put("condemned.json", marks)
    assert collect_twice(store, pass_hours) == 2


def test_marks_pass_from_one_worker_to_the_next(store, pass_hours):
    upload(store, {"dead": b"1"})
    deleted = []
    for _ in range(2):
        pass_hours(3)
        deleted.append(collect_garbage(FileStore(str(store)), list, HOUR))
    assert deleted == [0, 2]


def test_the_temporary_files_of_killed_writers_are_collected(store, pass_hours):
    live = upload(store, {"live": b"1"})
    kept = {*store.names(), "condemned.json"}
    for name in (live, "condemned"):
        (Path(str(store)) / "workspaces-default" / f"{name}.0123456789abcdef").write_bytes(b"half")
    collect_twice(store, pass_hours, live)
    assert set(store.names()) == kept


def test_an_object_that_cannot_be_deleted_holds_up_no_other(store, pass_hours, monkeypatch, caplog):
    stuck, *_ = sorted(store.add(bytes([number])) for number in range(5))
    client = store._client

    def refuse_one(paths):
        if stuck in str(paths):
            raise PermissionError("Operation not permitted")
        client.delete(paths)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_client", Mock(wraps=client, delete=refuse_one))
        assert collect_twice(store, pass_hours) == 4
    assert stuck in caplog.text
    pass_hours(3)
    assert collect_garbage(store, list, HOUR) == 1


def test_deleting_what_is_already_gone_is_no_fault(store):
    names = {store.add(b"1"), "never written"}
    assert (store.delete(names), list(store.names())) == (names, [])
