"""Real components and outside data that tests need, and what happens when one cannot be had."""

import os
import socket
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared_path(relative):
    """Other people's test files, which are kept beside the checkout and never in it."""
    path = PROJECT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"There is no shared/{relative} beside the checkout.")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
