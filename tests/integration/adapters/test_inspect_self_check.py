"""Inspect's own checks for sandboxes."""

import pytest
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from toolcell.adapters.inspect_ai import ToolcellSandbox

pytestmark = pytest.mark.anyio

NEED_ANOTHER_USER = ["test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"]


@pytest.fixture(scope="module")
async def sandbox(async_client):
    async with async_client.session() as session:
        yield ToolcellSandbox(session)


@pytest.mark.parametrize("name", [name for name in self_check.__all__ if name not in NEED_ANOTHER_USER])
@pytest.mark.slow
async def test_a_check_passes(sandbox, name):
    await getattr(self_check, name)(sandbox)


@pytest.mark.parametrize("name", NEED_ANOTHER_USER)
async def test_a_check_that_needs_another_user_is_refused(sandbox, name):
    with pytest.raises(SandboxUserUnsupportedError, match="as nobody, and cannot act as 'root'"):
        await getattr(self_check, name)(sandbox)


async def test_files_too_are_only_for_the_sandboxs_own_user(sandbox):
    await sandbox.write_file("own", "text", user="nobody")

    assert await sandbox.read_file("own", user="65534") == "text"
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox.read_file("own", user="root")
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox.write_file("own", "other", user="root")


async def test_the_checks_for_leftover_processes_can_see_processes(sandbox):
    """They would pass in an image with no `ps`."""
    assert "ps aux" in (await sandbox.exec(["ps", "aux"])).stdout


async def test_a_session_that_has_ended_is_unavailable(async_client):
    async with async_client.session() as session:
        sandbox = ToolcellSandbox(session)

    with pytest.raises(SandboxUnavailableError, match="closed"):
        await sandbox.exec(["true"])
    with pytest.raises(SandboxUnavailableError, match="closed"):
        await sandbox.read_file("any")
