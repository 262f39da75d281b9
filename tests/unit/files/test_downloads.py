"""A download into the folder that the files came from loses nothing of the user's."""

import time
from pathlib import Path

import pytest

from tests.support.round_trips import Project, shell
from toolcell_runtime.store import collect_garbage, download, merge, upload
from toolcell_runtime.store.manifest import load_manifest


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_what_the_user_changed_or_made_meanwhile_is_kept(project, caplog):
    project.upload("for name in both mine theirs touched; do echo old >$name; done")
    shell(project.mine, "for name in both mine new; do echo mine >$name; done; touch -d yesterday touched")
    saved = project.download("for name in both theirs touched new; do echo theirs >$name; done")

    assert project.files() == {
        **dict.fromkeys(["both", "mine", "new"], "mine"),
        **dict.fromkeys(["both.from-workspace", "new.from-workspace", "theirs", "touched"], "theirs"),
    }
    assert saved == ["both.from-workspace", "mine", "new.from-workspace", "theirs", "touched"]
    assert "Kept your 'both', 'new', which changed meanwhile" in caplog.text


def test_what_the_user_made_in_a_folder_that_was_empty_is_kept(project):
    project.upload(":")
    shell(project.mine, "echo mine >a")
    project.download("echo theirs >a; echo theirs >b")

    assert project.files() == {"a": "mine", "a.from-workspace": "theirs", "b": "theirs"}


def test_a_later_download_replaces_what_an_earlier_one_wrote(project, caplog):
    project.upload("echo old >a; echo old >b; echo old >c")
    project.download("for name in a b c new; do echo first >$name; done")
    shell(project.mine, "echo mine >b; echo old >c")
    project.download("echo second >a; echo second >new")

    assert project.files() == {"a": "second", "b": "mine", "c": "first", "new": "second"}
    assert not caplog.text


def test_beside_a_single_uploaded_file_results_are_replaced(project):
    project.upload("echo old >sales.csv; echo old >chart", [project.mine / "sales.csv"])
    shell(project.mine, "echo mine >sales.csv")
    project.download("echo new >sales.csv; echo new >chart")

    assert project.files() == {"sales.csv": "mine", "sales.csv.from-workspace": "new", "chart": "new"}


def test_files_that_were_added_later_are_protected_with_the_earlier_ones(project):
    project.upload("echo old >a; echo old >b", [project.mine / "a"])
    project.digest = merge(project.store, project.digest, upload(project.store, [project.mine / "b"]))
    shell(project.mine, "echo mine >a; echo mine >b")
    project.download("echo new >a; echo new >b")

    assert [project.files()[name] for name in "ab"] == ["mine", "mine"]


def test_a_virtual_environment_from_the_sandbox_is_not_mixed_into_the_users(project):
    project.upload("mkdir .venv; echo mine | tee a .venv/pyvenv.cfg")
    shell(project.theirs, "mkdir .venv; echo theirs >.venv/pyvenv.cfg; echo theirs >.venv/a.pth")
    latest = load_manifest(project.store, upload(project.store, [project.theirs / ".venv"]))
    latest = latest._replace(origin=load_manifest(project.store, project.digest).origin)
    for _ in range(2):
        download(project.store, latest, project.mine, project.records)

    assert project.files() == {
        **dict.fromkeys(["a", ".venv/pyvenv.cfg"], "mine"),
        **dict.fromkeys([".venv.from-workspace/pyvenv.cfg", ".venv.from-workspace/a.pth"], "theirs"),
    }


def test_a_file_that_became_a_folder_and_the_reverse_do_not_stop_the_rest(project):
    project.upload("echo old >file; mkdir folder; echo old >folder/x")
    project.download("rm -r file folder; mkdir file; for name in file/x folder z; do echo new >$name; done")

    assert project.files() == {
        **dict.fromkeys(["file", "folder/x"], "old"),
        **dict.fromkeys(["file.from-workspace/x", "folder.from-workspace", "z"], "new"),
    }


def test_garbage_collection_keeps_what_a_download_compares_with(project, monkeypatch):
    project.upload("echo old >a")
    upload(project.store, {"unused": b"x"})
    deleted, now = 0, time.time()
    for hours in (3, 6):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + hours * 3600)
        deleted += collect_garbage(project.store, lambda: [project.digest], 60)
    shell(project.mine, "echo mine >a")
    project.download("echo new >a")

    assert deleted and Path(project.mine, "a").read_text() == "mine\n"


def test_a_version_that_was_set_aside_is_replaced_only_if_the_user_left_it_alone(project):
    project.upload("echo old >a; echo old >b")
    shell(project.mine, "echo mine >a; echo mine >b")
    project.download("echo first >a; echo first >b")
    shell(project.mine, "echo merged >a.from-workspace")
    project.download("echo second >a; echo second >b")

    assert project.files() == {
        "a": "mine",
        "a.from-workspace": "merged",
        "a.from-workspace-2": "second",
        "b": "mine",
        "b.from-workspace": "second",
    }


def test_two_jobs_on_one_folder_do_not_undo_each_other(project, tmp_path):
    project.upload("echo old >a; echo old >b; echo old >both")
    second = upload(project.store, {"": project.mine})
    download(project.store, load_manifest(project.store, second), tmp_path / "second")
    project.download("echo first >a; echo first >both")
    project.digest, project.theirs = second, tmp_path / "second"
    project.download("echo second >b; echo second >both")

    assert project.files() == {"a": "first", "b": "second", "both": "first", "both.from-workspace": "second"}


def test_adding_a_file_does_not_make_the_last_download_the_users_work(project, caplog):
    project.upload("echo old >a")
    project.download("echo first >a")
    shell(project.mine, f"echo old >b; cp -p b {project.theirs}")
    project.digest = upload(project.store, [project.mine / "b"], project.digest)
    shell(project.mine, "echo mine >b")
    project.download("echo second >a")

    assert (project.files(), caplog.text) == ({"a": "second", "b": "mine"}, "")
