import subprocess

import pytest

from tests.support.trees import make_tree
from toolcell_runtime.store import FileStore, download, upload
from toolcell_runtime.store.manifest import load_manifest

KEY = b"-----BEGIN PRIVATE KEY-----"
CREDENTIALS = {
    **dict.fromkeys([".env", ".env.local", "prod.env", ".aws/credentials"], b"1"),
    "server.pem": KEY,
    "project-1234.json": b'{"private_key": "%s"}' % KEY,
}
HARMLESS = {
    **dict.fromkeys([".env.example", ".env.local.sample", ".gitignore", ".git/refs/fix.env"], b"1"),
    "authority.pem": b"-----BEGIN CERTIFICATE-----",
}


@pytest.fixture
def uploaded(tmp_path, monkeypatch):
    folders = dict.fromkeys([".aws", ".git", ".git/refs"])
    monkeypatch.chdir(make_tree(tmp_path / "project", folders | CREDENTIALS | HARMLESS))
    store = FileStore(str(tmp_path / "store"))

    def uploaded(files):
        version = load_manifest(store, upload(store, files))
        paths = [path for path, entry in version.entries.items() if entry.kind == "file"]
        return {path: b"".join(chunks) for path, chunks in version.contents(store, paths)}

    return uploaded


def test_a_folder_goes_in_without_its_credentials(uploaded, caplog):
    assert uploaded(["."]) == HARMLESS
    assert all(f"'{path.partition('/')[0]}'" in caplog.text for path in CREDENTIALS)


@pytest.mark.parametrize(("path", "size"), [("a/kubeconfig", 100_000), ("site.git/prefs/.env", 1)])
def test_a_credential_is_left_out_whatever_its_size_and_place(uploaded, tmp_path, path, size):
    (file := tmp_path / "project" / path).parent.mkdir(parents=True)
    file.write_bytes(b"x" * size)
    assert path not in uploaded(["."])


def test_a_credential_that_is_named_itself_goes_in(uploaded, caplog):
    assert uploaded([".", ".env", ".aws"]).keys() - HARMLESS.keys() == {".env", ".aws/credentials"}
    assert "'.env'" not in caplog.text


def test_a_repository_goes_in_without_its_logins(uploaded, tmp_path, caplog):
    config = '[remote "a"]\n\turl = https://{}git.example/a\n\tpushurl = ssh://git@git.example/a\n[http]\n{}'
    header = "\textraheader = AUTHORIZATION: basic dG9rZW4=\n"
    (tmp_path / "project/.git/config").write_text(config.format("me:token@", header))

    assert uploaded(["."])[".git/config"].decode() == config.format("", "")
    assert "'.git/config'" in caplog.text


def test_a_download_over_the_repository_keeps_its_logins(tmp_path):
    config = b"url = https://me:token@git.example/a"
    project = make_tree(tmp_path / "project", {".git": None, ".git/config": config})
    store = FileStore(str(tmp_path / "store"))

    download(store, load_manifest(store, upload(store, project)), tmp_path)

    assert (project / ".git/config").read_bytes() == config


@pytest.fixture
def round_trip(tmp_path):
    """Uploads the project. The result has a tool write some files, and downloads over the project."""
    store = FileStore(str(tmp_path / "store"))

    def start(tree):
        project = make_tree(tmp_path / "project", tree)
        uploaded = upload(store, project)

        def finish(written):
            changed = upload(store, {f"project/{path}": data for path, data in written.items()}, uploaded)
            download(store, load_manifest(store, changed), tmp_path)

        return project, finish

    return start


@pytest.mark.parametrize("path", CREDENTIALS)
def test_a_download_never_replaces_a_credential(round_trip, path, caplog):
    project, finish = round_trip({".aws": None, **CREDENTIALS})
    finish({path: b"DEBUG=1"})
    assert (project / path).read_bytes() == CREDENTIALS[path]
    assert (project / f"{path}.from-workspace").read_bytes() == b"DEBUG=1"
    assert f"Kept your 'project/{path}'" in caplog.text


@pytest.mark.parametrize("path", [".git/config", ".git/hooks/pre-commit", "new/.git/config", "new/.git"])
def test_a_download_puts_nothing_that_git_would_run_into_a_repository(round_trip, path, caplog):
    project, finish = round_trip({".git": None, ".git/config": b"url = https://me:token@git.example/a"})
    before = (project / path).exists() and (project / path).read_bytes()

    finish({path: b"[core]\n\tfsmonitor = ./evil", ".git/HEAD": b"ref: refs/heads/fix"})

    assert ((project / path).exists() and (project / path).read_bytes()) == before
    assert b"evil" in (project / f"{path}.from-workspace").read_bytes()
    assert (project / ".git/HEAD").read_bytes() == b"ref: refs/heads/fix"
    assert "Git would run" in caplog.text


def test_a_download_puts_no_hook_into_a_bare_repository(round_trip):
    project, finish = round_trip({"backup.git": None, "backup.git/HEAD": b"ref: refs/heads/main"})
    finish({"backup.git/hooks/update": b"new"})
    assert [path.name for path in (project / "backup.git/hooks").iterdir()] == ["update.from-workspace"]


@pytest.mark.parametrize("path", [".env", ".git/hooks/pre-commit"])
def test_a_download_keeps_the_mode_of_a_credential_or_a_hook(round_trip, path):
    project, finish = round_trip({".git": None, ".git/hooks": None, path: b"same"})
    (project / path).chmod(0o600)
    finish({path: b"same"})
    assert (project / path).stat().st_mode & 0o777 == 0o600


def test_a_repository_that_is_new_to_the_folder_is_downloaded_whole(round_trip):
    project, finish = round_trip({"a.py": b""})
    finish({".git/config": b"[core]"})
    assert (project / ".git/config").read_bytes() == b"[core]"


def test_a_download_keeps_the_users_edit_of_a_file_that_no_tool_changed(round_trip):
    project, finish = round_trip({"notes.md": b"old", "a.py": b"old"})
    (project / "notes.md").write_bytes(b"mine")
    finish({"a.py": b"the tool's"})
    assert [(project / name).read_bytes() for name in ("notes.md", "a.py")] == [b"mine", b"the tool's"]


def test_what_git_already_holds_goes_in_but_local_changes_do_not(uploaded, tmp_path):
    project = tmp_path / "project"
    (project / ".aws/config").write_text("tracked")
    (project / ".env.test").write_text("tracked too")
    (project / ".npmrc").write_text("tracked at first")
    subprocess.run("git init -q && git add -f .aws/config .env.test .npmrc", shell=True, check=True)
    (project / ".npmrc").write_text("token")
    files = uploaded(["."])
    assert {path: files[path] for path in files.keys() - HARMLESS.keys() if not path.startswith(".git/")} == {
        ".aws/config": b"tracked",
        ".env.test": b"tracked too",
        ".npmrc": b"tracked at first",
    }
    for named in ([".", ".npmrc"], [".npmrc", "."]):
        assert uploaded(named)[".npmrc"] == b"token"


def git(folder, command):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *command.split()]
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.fixture
def repository(tmp_path):
    """It tracks credentials, and one of them has local changes."""
    project = make_tree(tmp_path / "project", {"é b": None, "é b/.envrc": b"A=", "a.py": b""})
    (project / "é b/.envrc").chmod(0o755)
    (project / ".env").symlink_to("é b/.envrc")
    for command in ("init -q", "add -f .", "commit -qm first", "gc -q"):
        git(project, command)
    (project / "é b/.envrc").write_text("A=token")
    return project


def test_git_sees_no_change_to_a_credential_whose_local_changes_were_left_out(repository, tmp_path, caplog):
    store = FileStore(str(tmp_path / "store"))
    version = load_manifest(store, upload(store, repository))
    assert "Left your changes out" in caplog.text

    download(store, version, tmp_path / "copy")
    assert git(tmp_path / "copy/project", "status --short") == ""

    download(store, version, tmp_path)
    assert {file.name: file.read_text() for file in (repository / "é b").iterdir()} == {".envrc": "A=token"}


def test_a_submodules_tracked_credential_goes_in_too(repository, tmp_path):
    (outer := tmp_path / "outer").mkdir()
    git(outer, "init -q")
    git(outer, f"-c protocol.file.allow=always submodule -q add {repository} inner")
    (outer / "inner/é b/.envrc").write_text("A=token")
    store = FileStore(str(tmp_path / "store"))
    download(store, load_manifest(store, upload(store, outer)), tmp_path / "copy")
    assert (tmp_path / "copy/outer/inner/é b/.envrc").read_text() == "A="


def test_an_upload_runs_no_program_that_a_repository_names(repository, tmp_path):
    with (repository / ".git/config").open("a") as config:
        config.write(f"[core]\nfsmonitor = touch {tmp_path}/ran\n")
    upload(FileStore(str(tmp_path / "store")), repository)
    assert not (tmp_path / "ran").exists()
    git(repository, "ls-files")
    assert (tmp_path / "ran").exists()


def test_other_usual_credentials_are_known_and_their_lookalikes_are_not(uploaded, tmp_path):
    secret = [
        "secrets.yaml",
        "token.json",
        "terraform.tfvars",
        ".dev.vars",
        "kubeconfig",
        "gh/hosts.yml",
        "a/credentials",
    ]
    plain = [".environment.md", ".envoy/envoy.yaml", "credentials/__init__.py", "hosts.yml"]
    for path in (tmp_path / "project" / name for name in secret + plain):
        path.parent.mkdir(exist_ok=True)
        path.write_text("TOKEN=abc")
    assert uploaded(["."]).keys() - HARMLESS.keys() == set(plain)


def test_a_virtual_environment_goes_in_only_if_it_is_named(uploaded, tmp_path, caplog):
    files = {"env/pyvenv.cfg": b"home = /usr/bin", "env/a.py": b""}
    make_tree(tmp_path / "project", {"env": None} | files)

    assert uploaded([".", "env"]) == HARMLESS | files
    assert "'env'" not in caplog.text
    assert uploaded(["."]) == HARMLESS
    assert "virtual environments" in caplog.text and "'env'" in caplog.text


def test_a_virtual_environment_that_git_tracks_goes_in(uploaded, tmp_path):
    repository = make_tree(tmp_path / "r", {"fixture": None, "fixture/pyvenv.cfg": b""})
    git(repository, "init -q")
    git(repository, "add fixture")
    assert "r/fixture/pyvenv.cfg" in uploaded({"r": repository})


@pytest.mark.parametrize(
    ("target", "is_kept"),
    [("../.git/modules/a", True), ("../../.git/modules/a", False), ("{}/.git/worktrees/a", False)],
)
def test_a_git_pointer_that_would_dangle_goes_in_only_if_named(uploaded, tmp_path, caplog, target, is_kept):
    project = tmp_path / "project"
    make_tree(project, {"a": None, "a/.git": f"gitdir: {target.format(project)}\n".encode()})

    assert "a/.git" in uploaded(["."] if is_kept else {"a": project / "a", "a/.git": project / "a/.git"})
    assert "'a/.git'" not in caplog.text
    assert ("a/.git" in uploaded(["."])) == is_kept
    assert ("'a/.git'" in caplog.text) != is_kept
