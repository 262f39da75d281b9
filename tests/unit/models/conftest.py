import pytest

from tests.support.providers import ProviderServer
from toolcell.models import direct, shared
from toolcell.models.exchange import ChatRequest
from toolcell.models.history import History
from toolcell_proto.jobs import ModelSpec


@pytest.fixture(scope="module")
def loopback():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def provider(loopback, monkeypatch):
    for name, value in loopback.env.items():
        monkeypatch.setenv(name, value)
    shared._named_model.cache_clear()
    loopback.expect()
    yield loopback
    shared._named_model.cache_clear()


@pytest.fixture
def ask(provider):
    """One step, as the loop takes it. It appends to `stored`, the conversation's messages."""

    def ask(model, stored=None, results=(), **request):
        stored = [] if stored is None else stored
        history = History(stored)
        history.answer(results)
        if not results:
            history.say("Go.")
        outcome = direct.Exchange(ChatRequest(ModelSpec(name=model), **request), history).outcome()
        stored += history.dump_added()
        return outcome

    return ask
