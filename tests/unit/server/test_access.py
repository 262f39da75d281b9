import asyncio

import pytest
from anyio import BrokenResourceError

from toolcell.server import access
from toolcell.server.tokens import Tokens, load_tokens
from toolcell_proto.errors import UsageError
from toolcell_runtime.settings import Settings


@pytest.mark.parametrize(
    ("tokens", "reason"),
    [
        ({"a": "short"}, "16 to 512"),
        ({"a": "é" * 20}, "ASCII"),
        ({"a": "x" * 20, "b": "x" * 20}, "same API token"),
    ],
)
def test_a_weak_or_shared_token_is_refused_without_being_shown(tokens, reason):
    with pytest.raises(UsageError, match=reason) as refusal:
        Tokens(tokens)
    assert tokens["a"] not in str(refusal.value)


def test_the_generated_token_lasts_and_may_be_edited(tmp_path):
    settings = Settings(home=tmp_path / "my home")
    _, path = load_tokens(settings)
    assert load_tokens(settings)[0].find(path.read_text().strip()).tenant == "default"
    assert list(path.parent.iterdir()) == [path]

    path.write_bytes(b"\xef\xbb\xbfa-token-of-my-own-choice\r\n\r\n")
    assert load_tokens(settings)[0].find("a-token-of-my-own-choice").tenant == "default"
    path.write_text("")
    with pytest.raises(UsageError, match="delete"):
        load_tokens(settings)


def test_a_tenant_with_too_many_open_requests_does_not_keep_out_another(monkeypatch):
    monkeypatch.setattr(access, "MAX_OPEN_REQUESTS", 2)
    statuses = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await asyncio.sleep(0)  # The others begin before this one ends.

    async def send(message):
        if "status" in message:
            statuses.append(message["status"])

    guarded = access.AccessControl(app, Tokens({"a": "a" * 16, "b": "b" * 16}))

    async def together(*tenants):
        headers = ([(b"authorization", b"Bearer " + tenant * 16)] for tenant in tenants)
        scopes = ({"type": "http", "method": "GET", "path": "/v1/jobs", "headers": each} for each in headers)
        await asyncio.gather(*(guarded(scope, None, send) for scope in scopes))

    asyncio.run(together(b"a", b"a", b"a", b"b"))
    asyncio.run(together(b"a"))
    assert statuses == [200, 200, 429, 200, 200]


def test_a_reader_that_leaves_an_event_stream_is_no_error_but_other_faults_are():
    def request(error):
        async def app(scope, receive, send):
            raise ExceptionGroup("FastAPI's task group", [error])

        scope = {
            "type": "http",
            "method": "GET",
            "path": "/v1/jobs",
            "headers": [(b"authorization", b"Bearer " + b"a" * 16)],
        }
        asyncio.run(access.AccessControl(app, Tokens({"a": "a" * 16}))(scope, None, None))

    request(BrokenResourceError())
    with pytest.raises(ExceptionGroup):
        request(ValueError())
