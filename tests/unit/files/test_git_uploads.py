"""What an upload leaves out or respells does not end up as a change in a tool's commit."""

import pytest

from tests.support.round_trips import COMMIT, REPOSITORY, STATE, Project, shell
from toolcell_runtime.store import download, upload
from toolcell_runtime.store.manifest import load_manifest


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


LEFT_OUT = {
    "link": "ln -s ../shared kept",
    "credential link": "ln -s /nowhere/.env .env",
    "file in an environment": "mkdir env; echo pyvenv.cfg >.gitignore; touch env/pyvenv.cfg env/notes",
}
MARKS = "git ls-files -v | grep -v ^H || :"


@pytest.mark.parametrize("tracked", LEFT_OUT)
def test_a_commit_in_the_sandbox_does_not_delete_what_an_upload_left_out(project, tracked):
    project.upload(f"echo private >../shared; {LEFT_OUT[tracked]}; {REPOSITORY}")
    assert shell(project.theirs, "git status --short; find . -type l; ! grep -r private .") == ""
    assert shell(project.mine, MARKS) == ""

    for step in ("git stash -q; git reset -q --hard", "git switch -qc f; git add -A"):
        shell(project.mine, "touch -d yesterday b; git status")
        project.download(f"{step}; echo more >>a; git commit -qam theirs")
        assert shell(project.mine, f"git status --short; git diff --name-only HEAD~; {MARKS}") == "a\n"
    assert shell(project.mine, "git log --format=%s") == "theirs\ntheirs\none\n"


def test_a_submodules_link_is_not_deleted_either(project):
    shell(project.mine, f"mkdir ../inner; cd ../inner; ln -s /nowhere kept; {REPOSITORY}")
    project.upload(f"{REPOSITORY}; git -c protocol.file.allow=always submodule -q add ../inner")
    project.download(f"cd inner; {COMMIT}")

    assert shell(project.mine / "inner", f"git status --short; git diff --name-only HEAD~; {MARKS}") == "a\n"


def test_only_the_users_own_marks_come_back(project):
    project.upload(f"ln -s /x kept; ln -s /x own; {REPOSITORY}; git update-index --skip-worktree own")
    project.download(f"{COMMIT}; git update-index --skip-worktree b")

    assert shell(project.mine, f"{STATE}; {MARKS}") == "## main\ntheirs\nS own\n"


def test_git_sees_changes_to_an_environment_that_was_named(project):
    files = {"": project.mine, "env": project.mine / "env"}
    shell(project.mine, f"{LEFT_OUT['file in an environment']}; {REPOSITORY}")
    version = load_manifest(project.store, upload(project.store, files))
    download(project.store, version, project.theirs)

    assert shell(project.theirs, "echo new >env/notes; git status --short") == " M env/notes\n"


def test_a_left_out_link_with_a_conflict_is_named_with_the_risk(project, caplog):
    relink = "ln -sfn /$(git branch --show-current) link; git commit -qam link"
    branches = f"git switch -qc f; {relink}; git switch -q main; {relink}"
    project.upload(f"ln -s /x link; ln -s /x other; {REPOSITORY}; {branches}; ! git merge f")

    assert "Git tracks 'link', so a commit in the sandbox may record it as deleted." in caplog.text
    assert shell(project.theirs, "git status --short") == "UU link\n"


FORMATS = {
    "SHA-256": f"export GIT_DEFAULT_HASH=sha256; {REPOSITORY}",
    "split index": f"{REPOSITORY}; git config core.splitIndex true; git update-index --split-index",
}


@pytest.mark.parametrize("format", FORMATS)
def test_a_left_out_link_survives_in_any_format_of_index(project, format):
    project.upload(f"ln -s /x kept; {FORMATS[format]}")
    for _ in range(2):
        shell(project.mine, "touch -d yesterday b; git status")
        project.download("echo more >>a; git commit -qam theirs")
        assert shell(project.mine, f"{STATE}; git diff --name-only HEAD~; {MARKS}") == "## main\ntheirs\na\n"


def test_no_mark_comes_back_in_an_index_that_a_tool_split(project):
    project.upload(f"ln -s /x kept; {REPOSITORY}")
    project.download(f"{COMMIT}; git update-index --split-index")

    assert shell(project.mine, f"{STATE}; {MARKS}") == "## main\ntheirs\n"


@pytest.mark.parametrize("target", ["../d/x", "./x", "./../a", "../d/"])
def test_a_tracked_link_keeps_its_spelling_until_a_tool_retargets_it(project, target):
    project.upload(f"mkdir d; touch d/x; ln -s {target} d/alias; {REPOSITORY}")
    changes = "git status --short; git diff --name-only HEAD~"
    project.download(COMMIT)
    assert shell(project.mine, changes) == "a\n"

    project.download("ln -sfn ./../b d/alias; git commit -qam retarget")
    assert shell(project.mine, f"{changes}; readlink d/alias") == "d/alias\n./../b\n"


@pytest.mark.parametrize("target", ["d/../a", "'../my project/a'", '"$PWD/a"'])
def test_a_link_whose_spelling_could_lead_outside_is_respelt(project, target):
    project.upload(f"mkdir d; ln -s {target} alias; {REPOSITORY}")

    assert shell(project.theirs, "readlink alias") == "a\n"
