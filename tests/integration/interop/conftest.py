from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shop_path():
    return Path(__file__).with_name("shop.py")
