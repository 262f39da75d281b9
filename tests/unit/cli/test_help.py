import subprocess
import sys

import pytest
from typer.main import get_command

from toolcell.cli.app import build_app

COMMANDS = get_command(build_app()).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_takes_json(name):
    assert f"toolcell {name}" in COMMANDS[name].help.partition("Example")[2]
    assert any("--json" in parameter.opts for parameter in COMMANDS[name].params)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "toolcell", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in shown.stderr.splitlines()}

    assert "typer" in imported
    assert not imported & {"celery", "docker", "redis", "pydantic", "pydantic_ai", "openai", "google", "rich"}
