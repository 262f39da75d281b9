"""The programs in the manual and the examples of release 0.1.0 run unchanged on this code.

They are read from Git's history. The loopback server stands in for the providers.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.components import PROJECT, missing
from tests.support.manual import code_blocks, write_programs
from tests.support.providers import ProviderServer, Say
from tests.support.server import TOKENS, Server

pytestmark = pytest.mark.slow

RELEASE = "822ac4c90117a83b2d1356cbff9ef7e635b4b890"
PAGES = [
    "agents",
    "files",
    "jobs",
    "local-models",
    "mcp",
    "other-loops",
    "permissions",
    "reference",
    "tools",
    "tracing",
]
SALES = "date,region,amount\n2026-01-05, north ,10\n2026-02-08,South,unknown\n"


def call(name, **arguments):
    return Say(calls=[(name, arguments)])


def using(name, **arguments):
    """The replies of a model that calls one tool, and then repeats the results."""
    return [call(name, **arguments), lambda request: Say(" | ".join(request.results))]


SUM = using("sum_numbers", a=15, b=27)
OSLO = using("get_temperature", city="Oslo")
# Each example's command line, the model's replies, and a part of what it prints.
EXAMPLES = {
    "analyst.py sales.csv out": ([], "Kept 1 of 2 rows."),
    "approve_deletion.py <<< y": (using("delete_file", path="draft.txt"), "Files left: 0"),
    "conversation.py": (using("multiply", a=6, b=7) + using("multiply", a=42, b=2), "42 | 84"),
    "expected_failure.py": (using("count_stock", item="mangoes"), "We do not sell mangoes."),
    "forced_tool.py": (using("weekday", year=1969, month=7, day=20), "Sunday"),
    "hosted_search.py": (using("metres_to_feet", metres=330), "1083"),
    "mcp_time_server.py": ([], "Tokyo is at +9.0h."),
    "openai_loop.py": (OSLO, "5 degrees celsius in Oslo"),
    "pydantic_ai_agent.py": (OSLO, "5 degrees celsius in Oslo"),
    "reusable_agent.py": (
        2 * using("count_letter", word="strawberry", letter="r"),
        "3 (2 steps)\n3 (2 steps)",
    ),
    "streaming.py": (using("count_down", start=3), "3\n2\n1\nlift-off"),
    "structured_result.py": (
        [call("final_result", headline="Up", mean=20)],
        "Report(headline='Up', mean=20.0)",
    ),
    "sum_with_gemini.py": (SUM, "42.0"),
    "weather.py": (OSLO, "5 degrees celsius in Oslo"),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    command = ["git", "archive", RELEASE, "README.md", "docs", "examples"]
    archive = subprocess.run(command, cwd=PROJECT, capture_output=True)
    if archive.returncode:
        pytest.skip(
            f"This checkout lacks the commit {RELEASE}. In a shallow clone, run `git fetch --unshallow`."
        )
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def provider():
    with ProviderServer() as server:
        yield server


@pytest.fixture(scope="module")
def own_stack(start_module_stack, provider):
    return start_module_stack(env=provider.env)


@pytest.fixture
def shell(release, own_stack, provider, tmp_path):
    """Runs commands in a folder that has the release's examples, and gives what they print."""
    shutil.copytree(release / "examples", tmp_path / "examples")
    (tmp_path / "sales.csv").write_text(SALES)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def shell(commands, replies=(), **variables):
        provider.expect(*replies)
        env = os.environ | own_stack.env | {"PATH": path} | variables
        ran = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return shell


def test_no_page_or_example_is_left_out(release):
    assert {page.stem for page in release.glob("docs/*.md") if code_blocks(page, "python")} == set(PAGES)
    programs = {path.name for path in release.glob("examples/*")} - {"tools.py"}
    assert programs == {command.split()[0] for command in EXAMPLES}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_program_runs(release, shell, tmp_path, page):
    write_programs(release / "docs" / f"{page}.md", tmp_path)
    shell("python page.py")


@pytest.mark.parametrize("command", EXAMPLES, ids=lambda command: command.split()[0])
def test_an_example_runs(shell, command):
    replies, printed = EXAMPLES[command]
    assert printed in shell(f"python examples/{command}", replies)


def test_the_readmes_program_and_commands_run(release, shell, tmp_path):
    [program] = code_blocks(release / "README.md", "py")
    (tmp_path / "readme.py").write_text(program)
    assert shell("python readme.py", SUM) == "42.0\n"
    assert shell(code_blocks(release / "README.md", "sh")[-1], SUM).split() == ["42.0", "42.0"]


def test_the_commands_for_a_file_of_jobs_run(release, shell, tmp_path):
    write_programs(release / "docs/jobs.md", tmp_path)
    (tmp_path / "questions.jsonl").write_text('"What is 15 + 27?"\n')
    [commands] = code_blocks(release / "docs/jobs.md", "sh")
    shell(commands, using("add", a=15, b=27))
    # The page's own program may have put a job in the same group.
    assert json.loads((tmp_path / "results.jsonl").read_text().splitlines()[-1])["text"] == "42"


def test_the_commands_for_an_mcp_server_run(release, shell):
    [commands] = code_blocks(release / "docs/mcp.md", "console")
    assert "+09:00" in shell(commands.replace("$ ", ""), using("get_current_time", timezone="Asia/Tokyo"))


def test_the_commands_for_a_jobs_files_run(release, shell, tmp_path):
    [commands] = code_blocks(release / "docs/files.md", "console")
    run, *downloads = commands.split("$ ")[1:]
    code = "import matplotlib.pyplot as plt; plt.plot([10, 20]); plt.savefig('chart.png')"
    shell(run, using("run_python", code=code))
    assert (tmp_path / "results/chart.png").read_bytes().startswith(b"\x89PNG")

    newest = "from toolcell import Client; print(Client().jobs(limit=1)[0].id)"
    shell("".join(downloads).replace("JOB", shell(f"python -c '{newest}'").strip()))
    assert (tmp_path / "chart.png").read_bytes() == (tmp_path / "results/chart.png").read_bytes()


def test_the_program_for_the_http_api_runs(release, own_stack, shell, tmp_path):
    if not shutil.which("node"):
        missing("node is not on the path.")
    [program] = code_blocks(release / "docs/http-api.md", "js")
    (tmp_path / "page.mjs").write_text(program)
    with Server(own_stack) as server:
        assert (
            shell("node page.mjs", URL=server.url, TOKEN=TOKENS["bakery"]) == "I have refunded order 1042.\n"
        )
