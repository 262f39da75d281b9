import subprocess
import sys

import pytest


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize(("module", "extra"), [("inspect_ai", "inspect"), ("pydantic_ai", "pydantic-ai")])
def test_a_missing_framework_is_named_with_its_extra(module, extra):
    ran = run(f"import sys; sys.modules[{module!r}] = None; import toolcell.adapters.{module}")

    assert f'pip install ".[{extra}]"' in ran.stderr.splitlines()[-1]


def test_toolcell_itself_imports_no_adapter():
    ran = run("import sys; from toolcell import Agent, Client; import toolcell.cli.app; print(*sys.modules)")

    assert "toolcell.client" in ran.stdout
    assert "toolcell.adapters" not in ran.stdout
    assert "inspect_ai" not in ran.stdout
