"""The manual's examples work, and its links and names lead somewhere.

A page's `python` blocks are run. A `py` block needs a provider's key or is a fragment, so it is only
compiled. The commands in the tutorial's `console` blocks must print the lines shown beneath them.
"""

import ast
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from tests.support.components import PROJECT, missing
from tests.support.jaeger import Jaeger
from tests.support.manual import code_blocks, write_programs
from tests.support.stack import eventually, run_cli
from toolcell.cli.app import build_app
from toolcell_runtime.settings import Settings

PAGES = {path.name: path for path in sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])}
SLOW_PAGES = {"code-calls.md", "files.md", "mcp.md", "other-loops.md", "tools.md"}


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python(arguments, folder, **variables):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def follow_the_tutorial(folder):
    """Run its commands and check what they print. Returns the id of the last job."""
    write_programs(PAGES["tutorial.md"], folder)
    transcript = "".join(code_blocks(PAGES["tutorial.md"], "console"))
    job_id = ""
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, *lines = step.splitlines()
        program, *arguments = shlex.split(command.replace("JOB", job_id))
        ran = run_python(arguments if program == "python" else ["-m", program, *arguments], folder)
        for line in lines:  # An ellipsis stands for what differs from run to run.
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("…"))
            assert re.search(pattern, ran.stdout + ran.stderr), (command, ran.stdout, ran.stderr)
        if found := re.search(r"^Job: (\w+)", ran.stdout, re.MULTILINE):
            job_id = found[1]
    return job_id


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES))
        for page in PAGES
        if code_blocks(PAGES[page], "python") and page != "tutorial.md"
    ],
)
def test_a_pages_examples_run(stack, tmp_path, page):
    write_programs(PAGES[page], tmp_path)

    ran = run_python(["page.py"], tmp_path, **stack.env)

    assert ran.returncode == 0, ran.stderr


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows_and_end_in_jaeger(engine, tmp_path, monkeypatch, request):
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OTEL_TRACES_EXPORTER")
    request.addfinalizer(lambda: run_cli("down"))
    jaeger_url = json.loads(run_cli("up", "--json").stdout)["jaeger_url"] or missing("There is no Jaeger.")

    job_id = follow_the_tutorial(tmp_path)

    link = eventually(lambda: json.loads(run_cli("trace", job_id, "--json").stdout)["url"])
    assert link.startswith(jaeger_url)
    trace = Jaeger(jaeger_url, {}).trace(link.rpartition("/")[2])
    assert len(trace.named("execute_tool price")) == 2


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_fragments_compile_and_its_links_and_tests_exist(page):
    for block in code_blocks(PAGES[page], "py"):
        compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    text = PAGES[page].read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / (path or page)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    if named := re.findall(r"`(test_\w+)`", text):
        tests = "\n".join(
            f"{path.stem}( {path.read_text('utf-8')}" for path in PROJECT.glob("tests/**/test_*.py")
        )
        assert [name for name in named if f"{name}(" not in tests] == []


def test_the_reference_names_every_command_and_setting():
    reference = PAGES["reference.md"].read_text("utf-8")
    names = [f"`toolcell {name}" for name in get_command(build_app()).commands]
    names += [f"`{name}`" for name in Settings.model_fields]
    assert [name for name in names if name not in reference] == []
