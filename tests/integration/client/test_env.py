"""Configuration that is not secret reaches a sandbox as environment variables."""

import pytest

from toolcell import UsageError, code_tools
from toolcell_runtime.bundles import pack_files

TOOLS = b"""
import os, subprocess, tempfile, time
from toolcell import Permissions, tool

AT_IMPORT = os.environ["ACME_ENV"]

@tool(permissions=Permissions(network=["example.com"], secrets=["TOKEN"]))
def settings() -> dict:
    command = "printf %s $ACME_ENV; which python3 >&2"
    child = subprocess.run(command, shell=True, capture_output=True, text=True)
    return {
        "report": f"Q3 {AT_IMPORT} fell",
        "child": child.stdout,
        "has_python": bool(child.stderr),
        "zone": time.strftime("%z"),
        "token_is_the_secret": os.environ["TOKEN"] == "the-real-token",
        "has_proxy": bool(os.environ["https_proxy"]),
    }
"""


def test_variables_are_there_from_the_import_on_and_replace_no_secret_or_proxy(start_stack):
    client = start_stack(env={"TOOLCELL_SECRET_TOKEN": "the-real-token"}, orchestrators=0).client()
    env = {"ACME_ENV": "production", "TZ": "XYZ-3", "PATH": "/nowhere", "TOKEN": "other", "https_proxy": ""}
    packed = pack_files("tools", {"tools.py": TOOLS}, env=env, preload=True)

    tools = client.load_bundle(*packed, allow=["network:example.com", "secret:TOKEN"])

    assert tools.call("settings", {}).output == {
        "report": "Q3 production fell",
        "child": "production",
        "has_python": True,
        "zone": "+0300",
        "token_is_the_secret": True,
        "has_proxy": True,
    }


def test_the_order_of_variables_does_not_matter_but_their_values_do():
    first, second, third = (
        code_tools(env=env).pack()[0].id
        for env in ({"A": "1", "B": "2"}, {"B": "2", "A": "1"}, {"A": "1", "B": "3"})
    )
    assert first == second != third


def test_a_proxy_of_the_callers_is_refused_with_the_reason():
    with pytest.raises(UsageError, match=r"cannot set HTTPS_PROXY.*only through its worker"):
        pack_files("tools", {"tools.py": TOOLS}, env={"HTTPS_PROXY": "http://proxy.example:3128"})
