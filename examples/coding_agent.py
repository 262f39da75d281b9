"""A coding agent installs a repository's requirements, fixes a test, tries the server, and gives a diff.

    python examples/coding_agent.py [REPOSITORY MODEL]

With no arguments, a scripted model works on a small repository that is made here, and no key is needed.
Packages come from the operator's index. The sandbox has no other network.
"""

import sys
from pathlib import Path

from toolcell import Agent, Client, ScriptedModel

PROMPT = (
    "A test fails. Install the requirements, fix the code, and check that the server gives the right price."
)

SHOP = {
    "requirements.txt": "inflection\n",
    "prices.py": """from inflection import pluralize


def quote(item, count):
    return f"{count} {pluralize(item)} cost {count + 4} euros"
""",
    "test_prices.py": """import unittest

from prices import quote


class QuoteTest(unittest.TestCase):
    def test_each_costs_four_euros(self):
        self.assertEqual(quote("apple", 3), "3 apples cost 12 euros")
""",
    "server.py": """from wsgiref.simple_server import make_server

from prices import quote


def app(request, respond):
    respond("200 OK", [])
    return [quote("apple", int(request["QUERY_STRING"])).encode()]


make_server("localhost", 8000, app).serve_forever()
""",
}
SCRIPT = ScriptedModel(
    ("run_shell", {"command": "pip install -r requirements.txt"}),
    ("run_shell", {"command": "python -m unittest"}),
    ("search_files", {"pattern": "def quote"}),
    ("edit_file", {"path": "prices.py", "old": "count + 4", "new": "count * 4"}),
    ("run_shell", {"command": "python -m unittest"}),
    ("run_shell", {"command": "python server.py &"}),
    ("run_shell", {"command": "curl -sS --retry 5 --retry-all-errors 'localhost:8000?5'"}),
    "Fixed. The server says: {{result.stdout}}.",
)


def main(repository: str | None = None, model: str | None = None) -> None:
    files = {path.name: path for path in Path(repository).iterdir()} if repository else SHOP
    with Client() as client, client.session(files=files, allow=["packages"]) as session:
        session.run_shell("git init -q && git add -A && git commit -qm 'Before the agent'")
        result = client.submit(Agent(model or SCRIPT, tools=[session.tools]), PROMPT).result()
        print(result.error or result.text)
        print(session.run_shell("git add -A && git diff --cached").output["stdout"], end="")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (1, 3) else sys.exit(__doc__)
