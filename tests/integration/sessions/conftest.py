import pytest


@pytest.fixture
def session(client):
    """A new session on the shared stack."""
    with client.session() as session:
        yield session


@pytest.fixture(scope="module")
def shared_session(client):
    """One for all the tests of a module, which must leave it in working order."""
    with client.session(timeout=60) as session:
        yield session
