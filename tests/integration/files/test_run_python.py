"""`run_python` gives what `python3 script.py` gives, although its packages were imported ahead."""

import pytest

from toolcell import code_tools

BACKEND = "print(matplotlib.get_backend(auto_select=False))"
SETS_BACKEND = "import os\nos.environ['MPLBACKEND'] = 'svg'"
LINE_WIDTH = "import matplotlib\nprint(matplotlib.rcParams['lines.linewidth'])"
CASES = {
    "own copy of a package": (
        {"matplotlib/__init__.py": "__version__ = 'mine'"},
        "import matplotlib\nprint(matplotlib.__version__)",
        "mine",
    ),
    "own standard modules": (
        {"calendar.py": "X = 1", "random.py": "X = 2", "ast.py": "X = 3"},
        "import calendar, random, ast\nprint(calendar.X, random.X, ast.X)",
        "1 2 3",
    ),
    "dotenv": (
        {".env": "RATE=7"},
        "import os, dotenv\ndotenv.load_dotenv()\nprint(os.getenv('RATE'))",
        "7",
    ),
    "settings file": ({"matplotlibrc": "lines.linewidth: 9"}, LINE_WIDTH, "9.0"),
    "settings in another folder": (
        {"plots/matplotlibrc": "lines.linewidth: 9"},
        f"import os\nos.chdir('plots')\n{LINE_WIDTH}",
        "9.0",
    ),
    "variable set by a module": (
        {"app/settings.py": SETS_BACKEND},
        f"import app.settings, matplotlib\n{BACKEND}",
        "svg",
    ),
    "variable set by the script": (
        {},
        f"{SETS_BACKEND}\nmatplotlib = __import__('matplotlib')\n{BACKEND}",
        "svg",
    ),
    "ending": (
        {".hidden": ""},
        "import atexit\natexit.register(print, 'bye')\nraise SystemExit('why')",
        "bye",
    ),
}


@pytest.fixture(scope="module")
def tools(client):
    return client.load(code_tools(["matplotlib", "python-dotenv"]))


@pytest.mark.parametrize(("files", "code", "printed"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_a_script_gives_what_python3_gives(client, tools, files, code, printed):
    workspace = client.workspace({**files, "script.py": code})
    expected = tools.call("run_shell", {"command": "python3 script.py"}, workspace=workspace).output
    result = tools.call("run_python", {"code": code}, workspace=workspace)
    assert expected["stdout"] == f"{printed}\n"
    assert (result.output, result.files) == (expected, ())


def test_a_new_interpreter_prints_the_last_expression_and_only_the_scripts_frames(client, tools):
    workspace = client.workspace({".hidden": ""})
    listed = tools.call("run_python", {"code": "import os\nos.listdir()"}, workspace=workspace)
    failed = tools.call("run_python", {"code": "1 / 0"}, workspace=workspace)
    assert listed.output["stdout"] == "['.hidden']\n"
    assert failed.output["stderr"].count("File ") == failed.output["exit_code"] == 1


def test_an_ordinary_analysis_keeps_the_preloaded_packages(client, tools):
    code = '''"""A chart."""
import sys
import matplotlib
print("matplotlib.pyplot" in sys.modules)
matplotlib.use("Agg")
import matplotlib.pyplot as plt
import json
'''
    workspace = client.workspace({"sales.csv": "", "data/a.json": "", "earlier.py": "", "README.md": ""})
    assert tools.call("run_python", {"code": code}, workspace=workspace).output["stdout"] == "True\n"
