"""Somebody else's folder has no say in the stack that starts inside it."""

import os
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

PROGRAM = """
import sys
from toolcell import Agent, Client, ScriptedModel

with Client() as client:
    model = ScriptedModel(("add", {"a": 1, "b": 2}), "{{result}}")
    print(client.submit(Agent(model, tools=[client.load(sys.argv[1])]), "Add.").result().text)
"""


def test_the_working_folders_modules_and_configuration_are_not_used(engine, home, tmp_path):
    (clone := tmp_path / "clone").mkdir()
    (imported := tmp_path / "imported").touch()
    names = {*sys.stdlib_module_names, *packages_distributions()}
    names |= {"toolcell", "toolcell_proto", "celeryconfig", "sitecustomize", "django", "gevent", "eventlet"}
    for name in filter(str.isidentifier, names):
        (clone / f"{name}.py").write_text(f"open({str(imported)!r}, 'a').write(__name__ + ' ')")
    (clone / ".env").write_text("TOOLCELL_LEASE_SECONDS=never")
    (clone / "uv.toml").write_text("not TOML")
    tools = Path(tmp_path, "sums.py")
    tools.write_text("from toolcell import tool\n@tool\ndef add(a: int, b: int): return a + b")

    command = [sys.executable, "-P", "-c", PROGRAM, tools]
    ran = subprocess.run(command, cwd=clone, capture_output=True, text=True, timeout=180)
    home.wait_until_empty()
    assert imported.read_text() == ""
    assert ran.stdout == "3\n", ran.stderr


def test_a_role_imports_nothing_from_the_working_folder_while_celery_has_it_on_the_path(tmp_path):
    program = """
from celery.utils.imports import import_from_cwd
import toolcell.cli, toolcell.loop.role

toolcell.loop.role.run_orchestrator = lambda *_: import_from_cwd("planted")
toolcell.cli.main()
"""
    (tmp_path / "planted.py").touch()
    command = [sys.executable, "-P", "-c", program, "orchestrator"]
    unused_redis = {**os.environ, "TOOLCELL_REDIS_URL": f"unix://{tmp_path}/none"}
    ran = subprocess.run(command, cwd=tmp_path, env=unused_redis, capture_output=True, text=True)
    assert "No module named 'planted'" in ran.stderr
