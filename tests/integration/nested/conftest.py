from pathlib import Path

import pytest

SHOP = Path(__file__).with_name("shop.py")
GRANTS = ["filesystem", "secret:SHOP_KEY"]


@pytest.fixture(scope="session")
def nested_stack(start_lasting_stack):
    """Its worker has one slot, so every test shows that a cell does not keep its calls from starting."""
    stack = start_lasting_stack(env={"TOOLCELL_SECRET_SHOP_KEY": "opensesame123"}, workers=0)
    stack.start_role("worker", "--concurrency", 1)
    return stack


@pytest.fixture(scope="session")
def client(nested_stack):
    return nested_stack.client()


@pytest.fixture(scope="session")
def shop(client):
    return client.load(SHOP, allow=GRANTS)


@pytest.fixture(scope="session")
def session(client, shop):
    with client.session(calls=[shop]) as session:
        yield session
