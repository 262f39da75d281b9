from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def file_tools_path():
    return Path(__file__).with_name("tools.py")
