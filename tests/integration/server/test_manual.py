import os
import re
import shutil
import subprocess

from tests.support.components import PROJECT, missing
from tests.support.server import TOKENS

MANUAL = (PROJECT / "docs" / "http-api.md").read_text()


def test_the_example_runs(server):
    node = shutil.which("node") or missing("node is not on the path.")
    (program,) = re.findall(r"```js\n(.*?)```", MANUAL, re.DOTALL)
    env = {**os.environ, "URL": server.url, "TOKEN": TOKENS["bakery"]}
    ran = subprocess.run(
        [node, "--input-type=module"], input=program, env=env, capture_output=True, text=True
    )
    assert ran.stdout == "I have refunded order 1042.\n", ran.stderr


def test_every_route_is_listed(bakery):
    paths = bakery.http.get("/openapi.json").json()["paths"]
    served = {f"{method.upper()} {path.removesuffix('/{path}')}" for path in paths for method in paths[path]}
    assert served == set(re.findall(r"^\| `((?:GET|POST) \S+)`", MANUAL, re.MULTILINE))
