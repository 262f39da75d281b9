import pytest

TOOLS = '''
import time
from toolcell import Permissions, ToolContext, tool


@tool
def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


@tool
def reflect(ctx: ToolContext, value: object = None, seconds: float = 0) -> dict:
    time.sleep(seconds)
    return {"value": value, "context": ctx.context}


@tool(permissions=Permissions(destructive=True))
def wipe(name: str) -> str:
    return f"wiped {name}"


@tool(permissions=Permissions(scopes=["billing"]))
def bill() -> str:
    return "billed"
'''


@pytest.fixture(scope="package")
def tools_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("my tööls") / "tools.py"
    path.write_text(TOOLS)
    return path


@pytest.fixture(scope="package")
def all_tools(client, tools_path):
    return client.load(tools_path)


@pytest.fixture(scope="package")
def tools(all_tools):
    return all_tools.without("bill")
