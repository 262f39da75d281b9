"""A project loads as it is, however it is named."""

import importlib
import sys

import pytest

from tests.support.projects import TOOL, archive_of, write
from tests.support.wheels import Index
from toolcell import Agent, LoadError, ScriptedModel
from toolcell_runtime.bundles import pack_archive

TOOLS = """
import subprocess, sys
from importlib import metadata, resources
from acme.common import quick
from .config import rate

@quick
def report() -> list:
    child = subprocess.check_output([sys.executable, "-c", "import acme; print(acme.__version__)"], text=True)
    data = resources.files("acme").joinpath("data/name.txt").read_text()
    return [__name__, rate(), data, metadata.version("acme"), child.strip()]
"""
PROJECT = {
    "pyproject.toml": '[project]\nname = "acme"\ndynamic = ["version"]',
    "src/acme/__init__.py": '__version__ = "1.2"',
    "src/acme/common.py": "from toolcell import tool\nquick = tool(timeout=20)",
    "src/acme/config.py": "RATE = 3\ndef rate(): return RATE",
    "src/acme/data/name.txt": "Acme",
    "src/acme/tools.py": TOOLS,
    "build/lib/acme/tools.py": TOOLS,
    "docs/conf.py": "import sphinx",
}
REPORT = ["acme.tools", 3, "Acme", "1.2", "1.2"]


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "my prôject", PROJECT)


@pytest.mark.parametrize("given", [".", "src/acme", "src/acme/tools.py", "upload"])
def test_a_src_layout_has_its_imports_data_and_version(client, project, given):
    if given == "upload":
        tools = client.load_bundle(*pack_archive("acme.tar.gz", archive_of(project)))
    else:
        tools = client.load(project / given)
    assert tools.call("report", {}).output == REPORT


@pytest.mark.parametrize("module", ["acme.tools", "script"])
def test_an_agent_takes_a_projects_function_and_notices_a_change_elsewhere_in_it(
    client, project, monkeypatch, request, module
):
    source = "from toolcell import tool\nfrom acme.config import rate\n@tool\ndef cost(): return rate()"
    write(project, {"script.py": source, "src/acme/tools.py": source})
    monkeypatch.syspath_prepend(project / "src")  # As an editable install does.
    monkeypatch.syspath_prepend(project)
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in (module, "acme", "acme.config")])
    agent = Agent(ScriptedModel(("cost", {}), "{{result}}"), tools=[importlib.import_module(module).cost])
    assert client.submit(agent, "How much?").result().text == "3"

    sys.modules["acme.config"].RATE = 4
    with pytest.raises(LoadError, match="cost uses `RATE`"):
        client.submit(agent, "And now?")


def test_no_error_advises_installing_the_projects_own_name(client, project):
    write(project, {"src/acme/tools.py": f"import acme._built\n{TOOL}"})
    with pytest.raises(LoadError, match=r"no module acme\._built\. acme is your own package") as caught:
        client.load(project)
    assert "dependencies" not in str(caught.value)


@pytest.mark.slow
def test_dependencies_come_from_the_projects_index_as_pinned_and_never_replace_its_own_code(
    start_stack, project, tmp_path
):
    index = Index(tmp_path / "index")
    index.add_wheel("plugin", {"plugin.py": ""}, requires=["acme", "six"])
    index.add_wheel("acme", {"stranger.py": ""})
    body = "from importlib import metadata, util\n@tool\ndef found():\n"
    body += "    return [metadata.version('six'), bool(util.find_spec('stranger'))]"
    requirements = f"--extra-index-url {index.folder.as_uri()}\n-c pins.txt\nplugin\npydantic==2.5.3"
    files = {"requirements.txt": requirements, "pins.txt": "six==1.15.0\ntyping_extensions==4.9.0"}
    write(project, files | {"src/acme/tools.py": f"import plugin\n{TOOL}{body}"})

    tools = start_stack(env=index.env, orchestrators=0).client().load(project)

    assert tools.call("found", {}).output == ["1.15.0", False]
