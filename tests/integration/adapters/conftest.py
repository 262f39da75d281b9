import pytest

from toolcell import AsyncClient


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def async_client(stack, anyio_backend):
    async with AsyncClient(settings=stack.settings()) as client:
        yield client
