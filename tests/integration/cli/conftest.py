import pytest

TOOLS = '''
from toolcell import Permissions, ToolFailure, tool


@tool
def add(a: float, b: float) -> float:
    """Add two numbers."""
    print("adding")
    return a + b


@tool(permissions=Permissions(network=["api.example.com"], destructive=True))
def send(text: str) -> None:
    raise ToolFailure("unsent", text)
'''


@pytest.fixture(scope="package")
def tools_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("my tööls") / "tools.py"
    path.write_bytes(TOOLS.replace("\n", "\r\n").encode("utf-8-sig"))
    return path
