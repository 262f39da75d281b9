import subprocess

import pytest
from uv import find_uv_bin

from tests.support.components import PROJECT


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize("system", ["x86_64-apple-darwin", "aarch64-apple-darwin", "aarch64-manylinux_2_28"])
def test_the_pinned_libraries_install_without_a_compiler(system, python):
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--constraints=constraints.txt"]
    options = [
        "--all-extras",
        "--only-binary=:all:",
        f"--python-platform={system}",
        f"--python-version={python}",
    ]
    done = subprocess.run([*command, *options], cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
