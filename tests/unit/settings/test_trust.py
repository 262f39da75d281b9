"""A folder's `toolcell.toml` has no power until the user has trusted it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stack import run_cli
from toolcell import Client, UsageError
from toolcell_runtime.settings import load_settings

FILE = Path("toolcell.toml")


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (folder := tmp_path / "a clône").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    FILE.write_text('tenant = "theirs"\n')
    return folder


def refusal():
    with pytest.raises(UsageError, match="toolcell trust") as refused:
        load_settings()
    return str(refused.value)


def test_a_client_refuses_an_untrusted_file_and_says_how_to_trust_it(clone):
    with pytest.raises(UsageError, match="toolcell trust") as refused, Client():
        pass
    assert f"{clone / FILE} is not trusted" in str(refused.value)


@pytest.mark.parametrize("command", ["call a.py f", "mcp --tools a.py", "worker", "serve --port 0", "up"])
def test_commands_and_roles_refuse_an_untrusted_file(command):
    FILE.write_text("not even TOML")
    refused = run_cli(*command.split())
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "toolcell trust" in refused.stderr


def test_trust_is_for_one_content_at_one_path_until_it_is_revoked(clone, tmp_path, monkeypatch):
    assert run_cli("trust", "--yes").returncode == 0
    assert load_settings().tenant == "theirs"

    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(tmp_path)
        FILE.symlink_to(clone / FILE)
        assert "is not trusted" in refusal()

    FILE.write_text('tenant = "others"\n')
    assert "has changed" in refusal()
    run_cli("trust", "--yes")
    assert load_settings().tenant == "others"
    run_cli("trust", "--revoke")
    assert "is not trusted" in refusal()


def test_a_folder_cannot_bring_its_own_record_of_trust(clone, tmp_path, monkeypatch):
    FILE.write_text('home = ".toolcell"')
    run_cli("trust", "--yes")
    (tmp_path / ".toolcell").rename(clone / ".toolcell")
    monkeypatch.setenv("TOOLCELL_HOME", ".toolcell")
    assert "is not trusted" in refusal()


def test_trust_shows_what_the_file_grants_and_none_of_its_secrets():
    FILE.write_text(
        'redis_url = "redis://:hunter2@db.example:1/0?a=@b&password=hunter2"\n'
        'private_hosts = ["db:5432"]\nmodel = "\\u001b[2J"\n[api_tokens]\nacme = "hunter2"'
        '\n[named_tokens.alice]\ntoken = "hunter2"\nscopes = ["read"]'
    )
    trusted = run_cli("trust", "--yes", "--json")
    assert 'private_hosts = ["db:5432"]\n  Tools can reach these hosts' in trusted.stderr
    shown = json.loads(trusted.stdout)["settings"]
    assert shown["redis_url"] == "redis://***@db.example:1/0?a=@b&password=***"
    assert "hunter2" not in trusted.stdout + trusted.stderr
    assert "\x1b" not in trusted.stderr


def test_at_a_terminal_the_answer_no_trusts_nothing():
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    asked = subprocess.run([sys.executable, "-m", "toolcell", "trust"], stdin=theirs, capture_output=True)
    os.close(ours)
    os.close(theirs)
    assert (asked.returncode, b'tenant = "theirs"' in asked.stderr) == (1, True)
    assert "is not trusted" in refusal()


def test_with_no_terminal_to_ask_nothing_is_trusted():
    refused = run_cli("trust")
    assert (refused.returncode, 'tenant = "theirs"' in refused.stderr) == (2, True)
    assert "--yes" in refused.stderr
    assert "is not trusted" in refusal()


def test_a_file_that_the_operator_names_needs_no_trust(clone, monkeypatch):
    monkeypatch.setenv("TOOLCELL_CONFIG", str(clone / FILE))
    assert load_settings().tenant == "theirs"


def test_a_link_to_standard_input_is_not_read():
    FILE.unlink()
    FILE.symlink_to("/dev/stdin")
    assert "not a regular file" in run_cli("status", input="[").stderr
