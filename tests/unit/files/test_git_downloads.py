"""A download into a repository loses none of the user's work, and leaves Git right."""

import shutil
from pathlib import Path

import pytest

from tests.support.components import PROJECT
from tests.support.round_trips import COMMIT, REPOSITORY, STATE, Project, shell
from toolcell_runtime.store import download, upload
from toolcell_runtime.store.manifest import load_manifest


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_folder_that_was_deleted_comes_back_whole(project):
    project.upload(REPOSITORY)
    shutil.rmtree(project.mine)
    project.download()

    assert shell(project.mine, "git status --short; git log --format=%s") == "one\n"


def test_no_file_is_deleted_and_the_stale_ones_are_named(project, caplog):
    project.upload(f"{REPOSITORY}; git branch other")
    project.download("rm -rf .git; mv a c")

    assert project.files() == {"a": "one", "b": "one", "c": "one"}
    assert shell(project.mine, "git branch") == "* main\n  other\n"
    assert "Kept your 'a', which the workspace no longer has" in caplog.text


def test_a_commit_shows_though_its_refs_were_packed_and_the_index_was_refreshed(project):
    project.upload(f"{REPOSITORY}; git branch other")
    shell(project.mine, "touch -d yesterday b; git status")
    project.download("echo two >a; git commit -qam two; git branch -qD other; git gc -q")

    assert shell(project.mine, "git status --short; git log --format=%s") == "two\none\n"
    assert shell(project.mine, "git branch") == "* main\n  other\n"


REBASE = "git checkout -qb f; echo f >a; git commit -qam f; git switch -q main; echo m >a; git commit -qam m"
CONTINUE = "echo both >a; git add a; git rebase --continue"


@pytest.mark.parametrize("finisher", ["mine", "theirs"])
def test_a_rebase_that_either_side_finished_is_finished(project, finisher):
    project.upload(f"{REPOSITORY}; {REBASE}; git checkout -q f; ! git rebase main")
    shell(getattr(project, finisher), CONTINUE)
    project.download()

    assert shell(project.mine, "git status") == "On branch f\nnothing to commit, working tree clean\n"


@pytest.mark.parametrize("then", [":", "git gc -q"])
def test_where_both_committed_the_workspaces_commit_is_a_branch(project, then):
    project.upload(REPOSITORY)
    shell(project.mine, f"echo mine >b; git commit -qam mine; {then}")
    project.download("echo theirs >a; git commit -qam theirs")

    assert shell(project.mine, "git log -1 --format=%s; git log -1 --format=%s main.from-workspace") == (
        "mine\ntheirs\n"
    )
    assert project.files() == {"a": "theirs", "b": "mine"}


@pytest.mark.parametrize(
    ("mine", "theirs", "state", "branch"),
    [
        ("echo mine >b; git add b", COMMIT, "## main\n M a\nM  b\none\n", "main.from-workspace"),
        ("echo mine >b; git commit -qam mine", f"git switch -qc f; {COMMIT}", "## main\n M a\nmine\n", "f"),
        ("git switch -qc f", COMMIT, "## f\n M a\none\n", "main"),
        ("git commit -q --amend -m mine", COMMIT, "## main\n M a\nmine\n", "main.from-workspace"),
    ],
)
def test_a_checkout_that_the_user_works_in_stays_as_it_is(project, mine, theirs, state, branch):
    project.upload(REPOSITORY)
    shell(project.mine, mine)
    project.download(theirs)

    assert shell(project.mine, f"{STATE}; git log -1 --format=%s {branch}") == f"{state}theirs\n"


@pytest.mark.parametrize("then", [":", "git switch -qc other; git gc -q"])
def test_a_commit_that_the_user_packed_is_not_hidden(project, then):
    project.upload(f"{REPOSITORY}; git gc -q")
    shell(project.mine, f"echo mine >b; git commit -qam mine; git gc -q; {then}")
    project.download(COMMIT)

    assert shell(project.mine, "git show -s --format=%s main main.from-workspace") == "mine\ntheirs\n"


@pytest.mark.parametrize("mine", ["git add b", "git commit -qam mine"])
def test_a_packed_commit_that_the_users_branch_hides_is_named(project, caplog, mine):
    project.upload(REPOSITORY)
    shell(project.mine, f"echo mine >b; {mine}")
    head = shell(project.mine, "git rev-parse HEAD")
    project.download(f"{COMMIT}; git gc -q")

    assert shell(project.mine, "git rev-parse HEAD") == head
    assert shell(project.theirs, "git rev-parse HEAD").strip() in caplog.text
    assert shell(project.mine, "git log -1 --format=%s main.from-workspace") == "theirs\n"


def test_a_tool_that_only_looked_at_the_repository_causes_no_conflict(project, caplog):
    project.upload(REPOSITORY)
    shell(project.mine, "echo mine >b; git commit -qam mine")
    project.download("git status")

    assert (shell(project.mine, STATE), caplog.text) == ("## main\nmine\n", "")


def test_what_the_user_removed_from_a_repository_stays_removed(project):
    project.upload(f"{REPOSITORY}; git switch -qc f; mkdir d; echo f >d/x; git add .; git commit -qm f")
    shell(project.mine, "git switch -q main; git mv b c; git commit -qm moved")
    project.download()

    assert sorted(path.name for path in project.mine.iterdir()) == [".git", "a", "c"]


def test_a_commit_that_the_user_undid_comes_back_whole(project):
    project.upload(REPOSITORY)
    project.download(COMMIT)
    shell(project.mine, "git reset -q --hard HEAD~")
    project.download()

    assert shell(project.mine, STATE) == "## main\ntheirs\n"


def test_a_repository_that_was_deleted_inside_another_comes_back_whole(project):
    project.upload(f"{REPOSITORY}; mkdir inner; cd inner; {REPOSITORY}")
    shutil.rmtree(project.mine / "inner")
    project.download()

    assert shell(project.mine / "inner", f"{STATE}; ls") == "## main\none\na\nb\n"


def test_gits_own_notes_do_not_crowd_the_warning(project, caplog):
    project.upload(REPOSITORY)
    shell(project.mine, "echo mine >a; git commit -qam mine")
    project.download(COMMIT)

    assert "Kept your 'a', which changed" in caplog.text
    assert "Kept your branch 'main'. The workspace's is 'main.from-workspace'." in caplog.text
    assert ".git" not in caplog.text


def test_a_checkout_that_was_moved_keeps_the_users_work(project):
    project.upload(REPOSITORY)
    project.mine = project.mine.rename(project.mine.with_name("moved"))
    shell(project.mine, "echo mine >b; git commit -qam mine; echo unsaved >a")
    project.download(COMMIT)

    assert shell(project.mine, "git show -s --format=%s HEAD main.from-workspace") == "mine\ntheirs\n"
    assert project.files() == {
        "a": "unsaved",
        "a.from-workspace": "theirs",
        "b": "mine",
        "b.from-workspace": "one",
    }


def test_a_repository_that_only_downloads_have_touched_is_replaced(project, caplog):
    project.upload(REPOSITORY)
    project.mine = project.mine.with_name("results")
    project.download(COMMIT)
    project.download(f"rm -rf .git; {REPOSITORY}; echo other >a; git commit -qam other")

    assert (shell(project.mine, f"{STATE}; cat a"), caplog.text) == ("## main\nother\nother\n", "")


@pytest.mark.parametrize(
    ("change", "name"), [(":", "a"), ("git add a", "a"), ("git gc -q", "a"), (":", "new")]
)
def test_uncommitted_work_that_a_tool_discarded_is_copied_first(project, caplog, change, name):
    project.upload(f"{REPOSITORY}; echo built | tee built >.gitignore; echo unsaved >{name}; {change}")
    project.download(f"git reset -q --hard; for name in {name} b built; do echo theirs >$name; done")

    [copies] = (path for path in project.records.iterdir() if path.is_dir())
    assert {path.name: path.read_text() for path in copies.iterdir()} == {name: "unsaved\n"}
    assert project.files()[name] == "theirs"
    assert f"Replaced '{name}', which you had not committed. Your version is in {copies}." in caplog.text


def test_a_forks_download_does_not_drop_the_commits_of_its_session(project, tmp_path):
    project.upload(REPOSITORY)
    session, fork = project.theirs, shutil.copytree(project.theirs, tmp_path / "fork")
    project.download(COMMIT)
    project.theirs = fork
    project.download("echo fork >a; git commit -qam fork")
    assert shell(project.mine, "git show -s --format=%s HEAD main.from-workspace") == "theirs\nfork\n"

    project.theirs = session
    project.download("echo more >a; git commit -qam more")
    assert shell(project.mine, "git log --format=%s; cat a") == "more\ntheirs\none\nmore\n"


def test_an_earlier_version_does_not_undo_a_later_ones_commits(project, tmp_path):
    project.upload(REPOSITORY)
    project.download(COMMIT)
    earlier = shutil.copytree(project.theirs, tmp_path / "earlier")
    project.download("echo later >a; git commit -qam later")
    project.theirs = earlier
    project.download()

    assert shell(project.mine, "git log -1 --format=%s; cat a") == "later\nlater\n"


def test_a_download_that_stopped_has_not_moved_the_branch_and_the_next_finishes_it(
    project, monkeypatch, caplog
):
    def stop_at_b(draft, target, replace=Path.replace):
        if target.name == "b":
            raise KeyboardInterrupt
        return replace(draft, target)

    project.upload(REPOSITORY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop_at_b)
        project.download(f"echo changed >b; {COMMIT}")
    assert shell(project.mine, STATE) == "## main\n M a\none\n"
    assert "stopped partway. Run it again" in caplog.text

    project.download("echo again >a; git commit -qam again")
    assert shell(project.mine, STATE) == "## main\nagain\n"
    assert project.files() == {"a": "again", "b": "changed"}


def test_gits_locks_travel_in_neither_direction(project):
    project.upload(f"{REPOSITORY}; touch .git/index.lock uv.lock")
    assert [path.name for path in project.theirs.rglob("*.lock")] == ["uv.lock"]

    locked = upload(project.store, {".git/HEAD.lock": b""}, project.digest)
    download(project.store, load_manifest(project.store, locked), project.mine)
    assert not (project.mine / ".git/HEAD.lock").exists()


@pytest.mark.parametrize("layout", ["worktree", "subfolder", "overlooked"])
def test_uncommitted_work_is_copied_however_the_repository_is_laid_out(project, layout):
    shell(project.mine, f"mkdir src; echo one | tee src/a >src/b; {REPOSITORY}")
    shell(project.mine, "git worktree add -q ../tree; git update-index --skip-worktree a")
    project.mine = project.mine / {"worktree": "../tree", "subfolder": "src", "overlooked": ""}[layout]
    project.upload("echo unsaved >a")
    project.download("echo theirs | tee a >b")

    assert {path.name: path.read_text() for path in project.records.glob("*/*")} == {"a": "unsaved\n"}


def test_a_file_that_a_moved_checkout_already_had_is_not_taken_for_a_downloads(project):
    project.upload(f"{REPOSITORY}; echo unsaved >a")
    project.mine = project.mine.rename(project.mine.with_name("moved"))
    project.download()
    project.download("git reset -q --hard")

    assert project.files()["a"] == "unsaved"


def test_a_results_folder_follows_jobs_with_and_without_a_repository(project, tmp_path, caplog):
    results = tmp_path / "results"
    for script in (f"{REPOSITORY}; echo A >a", "echo B >a", f"{REPOSITORY}; echo A >a"):
        shell(project.mine, f"rm -rf .git *; {script}")
        manifest = load_manifest(project.store, upload(project.store, {"": project.mine}))
        download(project.store, manifest, results, project.records)
        assert (results / "a").read_text() == (project.mine / "a").read_text()
    assert (shell(results, STATE), caplog.text) == ("## main\n M a\none\n", "")


def test_a_log_that_git_has_trimmed_is_not_taken_for_a_forks(project):
    project.upload(f"export GIT_COMMITTER_DATE=2020-01-01T00:00:00; {REPOSITORY}")
    project.download(COMMIT)
    project.download("echo more >a; git commit -qam more; git gc -q")

    assert shell(project.mine, f"{STATE}; git branch") == "## main\nmore\n* main\n"


def test_each_packed_commit_gets_a_branch_in_a_moved_checkout(project):
    project.upload(REPOSITORY)
    project.mine = project.mine.rename(project.mine.with_name("moved"))
    project.download(f"{COMMIT}; git gc -q")
    project.download("git commit -q --allow-empty -m more; git gc -q")

    branches = "main main.from-workspace main.from-workspace-2"
    assert shell(project.mine, f"git show -s --format=%s {branches}") == "one\ntheirs\nmore\n"


def test_a_stash_that_a_tool_replaced_is_named(project, caplog):
    project.upload(f"{REPOSITORY}; echo mine >a; git stash -q")
    stash = shell(project.mine, "git rev-parse stash").strip()
    project.download("git stash drop -q; echo theirs >a; git stash -q")

    assert f"`git stash store {stash}`" in caplog.text


def test_a_branch_that_the_user_checked_out_in_a_moved_checkout_stays_as_it_is(project):
    project.upload(REPOSITORY)
    project.mine = project.mine.rename(project.mine.with_name("moved"))
    project.download(f"git switch -qc f; {COMMIT}")
    shell(project.mine, "git switch -q f")
    project.download("echo more >b; git commit -qam more")

    assert shell(project.mine, "git diff --cached; git show -s --format=%s f f.from-workspace") == (
        "theirs\nmore\n"
    )


def test_a_repository_with_no_commits_takes_the_workspaces(project):
    project.upload(REPOSITORY)
    project.mine = project.mine.with_name("results")
    shell(project.mine.parent, "git init -qb main results")
    project.download(COMMIT)

    assert shell(project.mine, STATE) == "## main\ntheirs\n"


def test_a_results_folder_follows_a_branch_that_was_packed_and_then_moved(project):
    project.upload(REPOSITORY)
    project.mine = project.mine.with_name("results")
    for script in (":", "git gc -q", COMMIT):
        project.download(script)

    assert shell(project.mine, f"{STATE}; git branch") == "## main\ntheirs\n* main\n"


@pytest.mark.parametrize("ref", ["branch", "tag"])
def test_a_packed_ref_that_a_tool_deleted_is_named(project, caplog, ref):
    project.upload(f"{REPOSITORY}; git {ref} other; git gc -q")
    commit = shell(project.mine, "git rev-parse other").strip()
    project.download(f"git {ref} -d other")

    assert f"`git {ref} other {commit}` brings it back" in caplog.text


def test_a_packed_branch_whose_name_the_users_branch_rules_out_does_not_stop_the_download(project, caplog):
    project.upload(REPOSITORY)
    shell(project.mine, "git gc -q; git branch fix")
    project.download(f"git switch -qc fix/a; {COMMIT}; git gc -q")

    assert shell(project.theirs, "git rev-parse HEAD").strip() in caplog.text


def commit_on_both_sides(project):
    project.upload(REPOSITORY)
    shell(project.mine, "echo mine >b; git commit -qam mine")
    project.download(COMMIT)


def test_the_users_packed_commit_on_a_branch_that_was_set_aside_is_not_hidden(project):
    commit_on_both_sides(project)
    shell(project.mine, "git switch -qf main.from-workspace; git commit -q --allow-empty -m added; git gc -q")
    project.download("git commit -q --allow-empty -m more")

    branches = "main.from-workspace main.from-workspace-2"
    assert shell(project.mine, f"git show -s --format=%s {branches}") == "added\nmore\n"


def test_a_branch_that_was_set_aside_does_not_move_while_it_is_checked_out(project):
    commit_on_both_sides(project)
    shell(project.mine, "git switch -qf main.from-workspace")
    project.download("echo more >a; git commit -qam more")

    assert shell(project.mine, STATE) == "## main.from-workspace\n M a\ntheirs\n"


@pytest.mark.parametrize("start", [":", "git gc -q"])
def test_a_branch_that_the_user_only_packed_moves_on(project, start):
    project.upload(f"{REPOSITORY}; {start}")
    project.download(COMMIT)
    shell(project.mine, "git gc -q")
    project.download()
    project.download("echo more >a; git commit -qam more")

    assert shell(project.mine, f"{STATE}; git branch") == "## main\nmore\n* main\n"


@pytest.mark.parametrize("mine", [":", "git gc -q"])
@pytest.mark.parametrize("theirs", [":", "git switch -q main", "git switch -q main; git gc -q"])
def test_a_branch_does_not_move_while_another_worktree_has_it(project, mine, theirs):
    project.upload(f"{REPOSITORY}; git branch f; {mine}")
    shell(project.mine, "git worktree add -q ../tree f")
    project.download(f"git switch -q f; {COMMIT}; {theirs}")

    assert shell(project.mine / "../tree", STATE) == "## f\none\n"
    assert shell(project.mine, "git branch --show-current; git diff --cached") == "main\n"
    assert shell(project.mine, "git log -1 --format=%s f.from-workspace") == "theirs\n"


def test_a_branch_that_was_set_aside_does_not_move_while_another_worktree_has_it(project):
    commit_on_both_sides(project)
    shell(project.mine, "git worktree add -q ../tree main.from-workspace")
    project.download("echo more >a; git commit -qam more")

    assert shell(project.mine / "../tree", STATE) == "## main.from-workspace\ntheirs\n"
    assert shell(project.mine, "git log -1 --format=%s main.from-workspace-2") == "more\n"


@pytest.mark.parametrize("mine", [":", "git gc -q"])
@pytest.mark.parametrize("theirs", [":", "git gc -q"])
def test_work_in_another_worktree_does_not_hold_the_checkout_back(project, mine, theirs):
    project.upload(f"{REPOSITORY}; git worktree add -q ../tree; {mine}")
    shell(project.mine / "../tree", "echo mine >b; git commit -qam mine")
    project.download(f"{COMMIT}; {theirs}")

    assert shell(project.mine, f"{STATE}; cd ../tree; {STATE}") == "## main\ntheirs\n## tree\nmine\n"


def test_a_worktree_that_only_the_sandbox_had_holds_no_branch(project):
    project.upload(REPOSITORY)
    project.download("git worktree add -q ../tree; rm -r ../tree")
    project.download(f"git worktree prune; git switch -q tree; {COMMIT}")

    assert shell(project.mine, STATE) == "## tree\ntheirs\n"


@pytest.mark.parametrize(("switch", "branch"), [(":", "main.from-workspace"), ("git switch -qc f", "f")])
def test_the_checkout_does_not_follow_a_branch_in_packed_refs_that_were_set_aside(project, switch, branch):
    project.upload(REPOSITORY)
    shell(project.mine, "git tag v; git pack-refs")
    project.download(f"{switch}; {COMMIT}; git gc -q")

    assert shell(project.mine, f"{STATE}; git log -1 --format=%s {branch}") == "## main\n M a\none\ntheirs\n"


def pack_on_both_sides(project, mine=":"):
    project.upload(REPOSITORY)
    shell(project.mine, f"git gc -q; {mine}")
    project.download(f"git switch -qc f; {COMMIT}; git gc -q")


def test_a_packed_branch_that_is_new_to_the_user_gets_its_own_name_and_moves_on(project, caplog):
    pack_on_both_sides(project)
    assert shell(project.mine, "git branch; git log -1 --format=%s f") == "  f\n* main\ntheirs\n"
    assert "your branch" not in caplog.text

    project.download("echo more >a; git commit -qam more")
    assert shell(project.mine, "git branch; git log -1 --format=%s f") == "  f\n* main\nmore\n"


def test_a_packed_branch_does_not_become_the_users_branch_that_has_no_commits(project):
    pack_on_both_sides(project, "git checkout -q --orphan f")

    assert shell(project.mine, "git branch") == "  f.from-workspace\n  main\n"


def test_a_repeated_download_does_not_switch_to_a_branch_that_stayed_behind(project):
    project.upload(REPOSITORY)
    shell(project.mine, "git tag v; git pack-refs")
    project.download(f"git switch -qc f; {COMMIT}; git gc -q")
    project.download("echo more >a; git commit -qam more; git gc -q")
    project.download()

    assert shell(project.mine, STATE) == "## main\n M a\none\n"


def test_gits_caches_get_no_second_copy(project, caplog):
    pack_on_both_sides(project)

    copies = {path.name for path in project.mine.rglob("*.from-workspace")}
    assert copies == {"HEAD.from-workspace", "packed-refs.from-workspace"}
    assert "info/" not in caplog.text
    shell(project.mine, "git fsck")


def test_a_branch_that_the_user_deleted_is_not_called_theirs(project, caplog):
    project.upload(f"{REPOSITORY}; git branch f")
    shell(project.mine, "git branch -qD f")
    project.download(f"git switch -q f; {COMMIT}; git switch -q main")

    assert caplog.messages == ["The workspace's branch 'f' is saved as 'f.from-workspace'."]


def test_the_recipe_for_a_merge_keeps_uncommitted_work(project):
    docs = (PROJECT / "docs/files.md").read_text()
    recipe = docs.partition("#### Merging")[2].partition("```sh")[2].partition("```")[0]
    project.upload(f"echo one | tee c d >gone; {REPOSITORY}")
    shell(project.mine, "echo mine >b; git commit -qam mine; echo unsaved | tee c d >notes; git add d")
    project.download(f"echo new >new; git add new; git rm -q gone; {COMMIT}")
    shell(project.mine, f"! git merge main.from-workspace 2>/dev/null; {recipe}")

    unsaved = dict.fromkeys(["c", "d", "notes"], "unsaved")
    assert project.files() == {"a": "theirs", "b": "mine", "new": "new", **unsaved}
    assert shell(project.mine, "git log -1 --format=%s HEAD^2") == "theirs\n"
