import shlex

import pytest

from toolcell import UsageError
from toolcell.cli.grants import assign_grants

SERVER = "mcp:python weather.py --units=metric"


@pytest.mark.parametrize("paths", [[SERVER], ["a.py"], ["a.py", "b.py"], ["code"]])
def test_a_bare_grant_is_for_a_lone_server_or_for_every_python_toolset(paths):
    assert assign_grants(paths, ["secret:K"]) == {path: ["secret:K"] for path in paths}


def test_beside_other_toolsets_the_code_tools_get_a_network_only_by_name():
    grants = assign_grants(["a.py", "code"], ["network", "secret:K", "packages", "code=network:a.example"])
    assert grants == {"a.py": ["network", "secret:K", "packages"], "code": ["packages", "network:a.example"]}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("a.py", "lib/a.py"),
        ("lib/a.py", "lib/a.py"),
        ("weather.py", SERVER),
        (SERVER, SERVER),
        ("clock", "mcp:python -m clock"),
        ("fetch", "mcp:/usr/bin/fetch --raw"),
    ],
)
def test_an_aimed_grant_reaches_one_toolset(name, path):
    paths = ["lib/a.py", SERVER, "mcp:python -m clock", "mcp:/usr/bin/fetch --raw"]
    aimed = assign_grants(paths, [f"{name}=secret:K"])
    assert {path: grants for path, grants in aimed.items() if grants} == {path: ["secret:K"]}


@pytest.mark.parametrize("option", ["secret:K*", "npx=secret:K*", "b.py=secret:K*", "=secret:K*"])
def test_an_unclear_grant_is_refused_with_a_working_flag_for_each_toolset(option):
    paths = ["my tools/a.py", ".", "mcp:npx one", "mcp:npx two"]
    with pytest.raises(UsageError) as refused:
        assign_grants(paths, [option])
    for path, line in zip(paths, str(refused.value).splitlines()[1:], strict=True):
        _, remedy = shlex.split(line)
        assert [path for path, grants in assign_grants(paths, [remedy]).items() if grants] == [path]
