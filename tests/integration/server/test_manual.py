import os
import re
import shutil
import subprocess

from tests.support.components import PROJECT, missing
from tests.support.server import TOKENS

MANUAL = (PROJECT / "docs" / "http-api.md").read_text()


def run_node(server, *arguments, input=None):
    node = shutil.which("node") or missing("node is not on the path.")
    env = {**os.environ, "URL": server.url, "TOKEN": TOKENS["bakery"]}
    ran = subprocess.run([node, *arguments], input=input, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_example_runs(server):
    (program,) = re.findall(r"```js\n(.*?)```", MANUAL, re.DOTALL)
    assert run_node(server, "--input-type=module", input=program) == "I have refunded order 1042.\n"


def test_the_example_of_a_session_runs(server):
    assert run_node(server, PROJECT / "examples" / "session.mjs").splitlines() == [
        "north sold 15",
        "south sold 27",
        "3 sales.csv",
        "The fork has 0, and the session has 42.",
    ]


def test_every_route_is_listed(bakery):
    paths = bakery.http.get("/openapi.json").json()["paths"]
    served = {f"{method.upper()} {path.removesuffix('/{path}')}" for path in paths for method in paths[path]}
    assert served == set(re.findall(r"^\| `((?:GET|POST|PUT|DELETE) \S+)`", MANUAL, re.MULTILINE))
