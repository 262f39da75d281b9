import pickle
import sys

import pytest

import toolcell
from toolcell import LoadError, ToolContext
from toolcell_runner.authoring import loading, stand_in

HEAD = "from toolcell import *\n"
PING = HEAD + "@tool\ndef ping():\n    return 'pong'\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads files as a sandbox does, and then undoes what that does to the interpreter."""
    real, before = sys.modules["toolcell"], set(sys.modules)
    monkeypatch.setattr(loading, "_compiled", {})
    for name in ("path", "meta_path", "path_importer_cache"):
        monkeypatch.setattr(sys, name, getattr(sys, name).copy())
    root = tmp_path / "my tools"

    def load(files, modules=("tools.py",), after_warm_up=lambda root: None):
        for name, source in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source.encode())
        stand_in.install_toolcell_module()
        loading.warm_up(root, root.rglob("*.py"))
        after_warm_up(root)
        return loading.load_tools(root, modules)

    yield load
    for name in set(sys.modules) - before:
        if name.startswith("toolcell.") or str(root) in repr(sys.modules[name]):
            del sys.modules[name]
    sys.modules["toolcell"] = real


def output(tools, name, arguments="{}"):
    return tools[name].invoke(arguments, ToolContext()).for_model()


def test_a_file_saved_with_a_bom_and_crlf_and_postponed_hints_works(load):
    source = (
        "\ufefffrom __future__ import annotations\nimport dataclasses\n"
        f"{HEAD}@tool\ndef name(café: Café, n: int):\n    return café.name * n\n"
        "@dataclasses.dataclass\nclass Café:\n    name: str\n"
    )
    tools = load({"tools.py": source.replace("\n", "\r\n")})
    assert output(tools, "name", '{"café": {"name": "é"}, "n": 2}') == "éé"
    assert pickle.loads(pickle.dumps(tools["name"].function)) is tools["name"].function


@pytest.mark.parametrize("modules", [("a.py", "b.py"), ("b.py", "a.py")])
def test_a_tool_that_a_sibling_imports_is_found_once(load, modules):
    files = {"a.py": PING, "b.py": HEAD + "from a import ping\n@tool\ndef twice():\n    return ping() * 2\n"}
    assert output(load(files, modules), "twice") == "pongpong"


def test_a_folder_that_is_a_package_may_import_relatively(load):
    files = {
        "__init__.py": "",
        "inner/words.py": "WORD = 'hi'",
        "inner/tools.py": "from .words import WORD\n" + PING,
    }
    assert list(load(files, ["inner/tools.py"])) == ["ping"]


@pytest.mark.parametrize("name", ["json.py", "colorsys.py", "my-tools.v2.py", "toolcell.py"])
def test_a_file_may_have_any_name_without_hiding_a_library(load, name):
    assert list(load({name: "import json, colorsys\njson.dumps(colorsys.ONE_THIRD)\n" + PING}, [name])) == [
        "ping"
    ]


def test_a_child_compiles_nothing_and_the_template_runs_nothing(load, capsys):
    def spoil(root):
        assert capsys.readouterr().out == ""
        for path in root.glob("*.py"):
            path.write_text("(")

    files = {"tools.py": "import sibling\n" + PING, "sibling.py": "print('ran')", "unused.py": "("}
    assert list(load(files, after_warm_up=spoil)) == ["ping"]
    assert capsys.readouterr().out == "ran\n"


def test_a_traceback_has_only_the_tools_own_frames(load):
    files = {
        "tools.py": HEAD + "import reader\n@tool\nasync def read():\n    return reader.parse('{')\n",
        "reader.py": "import json\ndef parse(text):\n    return json.loads(text)\n",
    }
    message = load(files)["read"].invoke("{}", ToolContext()).error.message
    assert [line for line in message.splitlines() if "File" in line] == [
        '  File "tools.py", line 5, in read',
        '  File "reader.py", line 3, in parse',
    ]
    assert "return json.loads(text)" in message and "JSONDecodeError: Expecting" in message


def test_a_file_may_hold_its_agent_and_import_every_public_name(load):
    source = (
        f"from toolcell import {', '.join(toolcell.__all__)}\nfrom toolcell.formats import parse\n{PING}"
        "agent: Agent | None = Agent('model', tools=[ping, hosted_tool('web_search'), code_tools()])\n"
        "if __name__ == '__main__':\n    agent.run('hi')\n"
    )
    assert list(load({"tools.py": source})) == ["ping"]


@pytest.mark.parametrize(
    ("source", "told"),
    [
        (PING + "def broken(:\n", r"syntax error in tools.py, line 5"),
        ("import absent.part\n", r'(?s)no module absent.*dependencies = \["PACKAGE"\].*load the folder'),
        ("def plain(): ...\n", "no tools in tools.py"),
        (PING + PING, "Two tools are named ping: at tools.py:2 and tools.py:6"),
        (PING + "print(Agent('m', tools=[ping]).run('hi').text)\n", r"(?s)__main__.*line 5.*Agent.run"),
        (PING + "with Client() as client: ...\n", "__main__"),
        (PING + "raise SystemExit(2)\n", "__main__"),
        ("import os\nos.environ['NO_SUCH']\n", r"(?s)\.env file.*env=.*KeyError: 'NO_SUCH'"),
        (
            "import pydantic\nclass Settings(pydantic.BaseModel):\n    stage: str\nSettings()\n",
            r"(?s)\.env file.*env=.*stage",
        ),
        ("{}['key']\n", r"(?s)while it was imported.*line 1.*KeyError"),
        (HEAD + "Permissions(network='a.example')\n", r"(?s)line 2.*Give a list"),
        (HEAD + "for n in range(1001): tool(name=f't{n}')(lambda: 1)\n", "the most is 1000"),
    ],
)
def test_each_mistake_gives_one_clear_message(load, source, told):
    with pytest.raises(LoadError, match=told):
        load({"tools.py": source})
