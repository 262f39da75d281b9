"""pip and uv in a real sandbox, installing from an index on loopback that wants a login."""

import pytest

from tests.support.images import programs_image
from tests.support.package_index import PASSWORD, TOKEN, serving_index

pytestmark = pytest.mark.slow

TOOLS = """
# /// script
# dependencies = DEPENDENCIES
# ///
import subprocess

from toolcell import Permissions, tool


def _run(command):
    done = subprocess.run(["bash", "-ec", command], cwd="/tmp", capture_output=True, text=True)
    return {"code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}


@tool(permissions=Permissions(packages=True), timeout=200)
def shell(command: str):
    return _run(command)
"""

# A build backend that needs nothing else, so that the loopback index is all that is asked.
BACKEND = """
import pathlib, zipfile

def build(folder, files):
    info = "built-1.0.dist-info"
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\\nName: built\\nVersion: 1.0\\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/RECORD"] = ""
    with zipfile.ZipFile(f"{folder}/built-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return "built-1.0-py3-none-any.whl"

def build_wheel(folder, *_, **__):
    return build(folder, {"built.py": "print('from source')"})

def build_editable(folder, *_, **__):
    return build(folder, {"built.pth": str(pathlib.Path.cwd())})
"""
PYPROJECT = '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with serving_index(tmp_path_factory.mktemp("index")) as index:
        script = {"INFO/entry_points.txt": "[console_scripts]\ngreet = greeting:main"}
        index.add_wheel("greeting", {"greeting.py": "from words import main", **script}, requires=["words"])
        index.add_wheel("words", {"words.py": "def main(): print('hello')"})
        index.add_wheel("backend", {"backend.py": BACKEND})
        index.add_source("built", PYPROJECT, "pyproject.toml")
        yield index


@pytest.fixture(scope="module")
def client(start_module_stack, engine, index):
    env = index.env | {"TOOLCELL_BASE_IMAGE": programs_image(engine)}
    return start_module_stack(env=env, orchestrators=0).client()


@pytest.fixture(scope="module")
def load(client, tmp_path_factory):
    def load(*dependencies):
        path = tmp_path_factory.mktemp("tools") / "tools.py"
        path.write_text(TOOLS.replace("DEPENDENCIES", repr(list(dependencies))))
        tools = client.load(path, allow=["packages"])

        def run(command):
            result = tools.call("shell", {"command": command})
            assert (result.output["code"], result.output["stderr"], result.stderr) == (0, "", "")
            return result.output["stdout"]

        return run

    return load


@pytest.fixture(
    scope="module", params=[(), pytest.param(("pip",), marks=pytest.mark.slow)], ids=["own", "newest"]
)
def run(request, load):
    return load(*request.param)


@pytest.mark.parametrize("pip", ["pip", pytest.param("python -m pip", marks=pytest.mark.slow)])
def test_pip_installs_quietly_and_leaves_no_cache_and_no_login(run, index, pip):
    printed = run(f"{pip} install greeting; .local/bin/greet; ls -A | grep -v cwd; env; grep -rI '' .local")
    assert "Successfully installed greeting-1.0 words-1.0\nhello\n.local\n" in printed
    assert PASSWORD not in printed and TOKEN not in printed
    assert index.storage.requests and not any(each["Authorization"] for _, each in index.storage.requests)


def test_pip_builds_a_source_archive_in_isolation(run):
    assert run("pip install -q built; python -c 'import built'") == "from source\n"


def test_pip_installs_a_project_for_editing(run):
    project = f"mkdir p; cd p; echo '{PYPROJECT}' > pyproject.toml; echo 'print(1)' > mine.py"
    assert run(f"{project}; pip install -q -e .; cd /; python -c 'import mine'") == "1\n"


def test_pip_installs_into_a_virtual_environment(run):
    assert run("python -m venv v; v/bin/pip install -q greeting; v/bin/greet; test ! -e .local") == "hello\n"


def test_uv_installs_too(load):
    assert load("uv")("uv venv -q; uv pip install -q greeting; .venv/bin/greet") == "hello\n"


def test_the_base_has_a_coding_agents_programs_and_git_needs_no_setup(run):
    commit = "git init -qb main r; cd r; git commit -q --allow-empty -m first; git log --format=%an"
    assert run(f"hash curl ps patch grep; {commit}") == "toolcell\n"


def test_without_the_grant_a_sessions_pip_does_not_retry_and_the_model_is_told_the_flag(client, index):
    before = len(index.server.requests)
    with client.session() as session:
        result = session.run_shell("pip install greeting")
    assert result.output["exit_code"] == 1 and "Retrying" not in result.for_model()
    assert result.for_model().count("`--allow packages`") == 1
    assert len(index.server.requests) == before
