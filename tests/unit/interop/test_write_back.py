"""How a server's changes reach the files that it was given a copy of."""

import os
import shutil
import subprocess

import pytest

from toolcell_runtime.store import FileStore, upload
from toolcell_runtime.store.manifest import Entry, Manifest, load_manifest
from toolcell_runtime.store.write_back import write_back


@pytest.fixture
def store(tmp_path):
    return FileStore((tmp_path / "store").as_uri(), "ledger")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    for name in ("a", "b", "c", "d", ".env"):
        (folder / name).write_text("old")
        os.utime(folder / name, ns=(1, 1))
    return folder


def change(store, roots, written, removed=(), links=()):
    digest = upload(store, roots)
    after = load_manifest(store, upload(store, written, digest))
    entries = {path: entry for path, entry in after.entries.items() if path not in removed}
    entries |= {path: Entry("link", target=target) for path, target in links}
    return load_manifest(store, digest), Manifest(entries, after.locations)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_changes_are_made_and_what_the_user_changed_meanwhile_is_kept(store, folder):
    written = {"in/a": "new", "in/b": "new", "in/e/f": "new", "in/.env": "new", "stray": "new"}
    before, after = change(store, {"in": folder}, written, ["in/c", "in/d"])
    for name in "bd":
        (folder / name).write_text("mine")
    write_back(store, before, after, {"in": folder})
    assert contents(folder) == {
        **dict.fromkeys(["a", "b.from-workspace", "e/f", ".env.from-workspace"], "new"),
        "b": "mine",
        "d": "mine",
        ".env": "old",
    }
    assert not (folder.parent / "stray").exists()


def test_a_file_with_another_name_in_the_workspace_goes_back_under_its_own(store, folder):
    roots = {"a-2": folder / "a"}
    before, after = change(store, roots, {"a-2": "new"})
    assert write_back(store, before, after, roots) == [folder / "a"]
    assert (folder / "a").read_text() == "new"


def test_a_single_file_gives_no_way_to_its_neighbours(store, folder):
    roots = {"a": folder / "a", "d": folder / "d"}
    before, after = change(store, roots, {"a": "new", "b": "new"}, links=[("d", ".env")])
    assert write_back(store, before, after, roots) == [folder / "a"]
    assert (folder / "b").read_text() == "old"
    assert not (folder / "d").is_symlink()


@pytest.mark.parametrize("servers_links", [[], [("latest", "b")]])
@pytest.mark.parametrize("users_target", ["./a", "c"])
def test_a_link_is_kept_if_the_user_pointed_it_elsewhere(store, folder, servers_links, users_target):
    (link := folder / "latest").symlink_to("./a")
    before, after = change(store, {"": folder}, {}, ["latest"], servers_links)
    link.unlink()
    link.symlink_to(users_target)
    write_back(store, before, after, {"": folder})
    expected = "c" if users_target == "c" else dict(servers_links).get("latest", False)
    assert (link.is_symlink() and link.resolve().name) == expected


def test_nothing_is_deleted_through_a_link(store, folder, tmp_path):
    before, after = change(store, {"": tmp_path / "mine"}, {"sub/a": "x"})
    (folder / "sub").symlink_to(tmp_path / "other")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "a").write_text("x")
    os.utime(tmp_path / "other" / "a", ns=(after.entries["sub/a"].modified_ns,) * 2)
    write_back(store, after, before, {"": folder})
    assert (tmp_path / "other" / "a").exists()


def git(folder, *words):
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True)


@pytest.mark.parametrize("root", ["", ".git"])
def test_nothing_that_git_would_run_is_written_back(store, folder, root, caplog):
    git(folder, "init", "-q")
    config, roots = (folder / ".git/config").read_text(), {root: folder / root}
    withheld = ["hooks/pre-commit", "HOOKS/post-merge", "commondir", "modules/a/b/config", "config.worktree"]
    written = {f".git/{name}": "new" for name in (*withheld, "config", "refs/heads/config")}
    before, after = change(store, roots, written | {"sub/.git": "new"}, links=[(".git/worktrees", "refs")])
    assert write_back(store, before, after, roots) == [folder / ".git/refs/heads/config"]
    assert (folder / ".git/config").read_text() == config
    assert "Git would run" in caplog.text


@pytest.mark.parametrize(("meanwhile", "staged"), [(["status"], ""), (["add", "c"], "b\nc\n")])
def test_an_index_is_kept_only_if_the_user_has_staged_something(store, folder, tmp_path, meanwhile, staged):
    git(folder, "init", "-q")
    git(folder, "add", "a")
    before = load_manifest(store, upload(store, {"": folder}))
    copy = shutil.copytree(folder, tmp_path / "copy")
    git(copy, "add", "b")
    git(copy, "commit", "-qm", "First")
    os.utime(folder / "a", ns=(10**9, 10**9))  # So that even `git status` writes the index anew.
    git(folder, *meanwhile)
    write_back(store, before, load_manifest(store, upload(store, {"": copy})), {"": folder})
    assert git(folder, "diff", "--cached", "--name-only", "--no-renames") == staged
