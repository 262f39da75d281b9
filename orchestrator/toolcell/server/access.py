"""Middleware that checks a request's token and scopes, limits a tenant's requests, and adds security headers.

The token is checked here and not in the routes, so that a new route is closed unless it is listed below,
and a stranger's upload is never read. Only a header carries it. With no cookie, and no CORS, another
site can make a browser send requests but never authorised ones.
"""

from collections import Counter

from anyio import BrokenResourceError, CancelScope
from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolcell.server.limits import MAX_OPEN_REQUESTS
from toolcell.server.problems import problem, refuse_scope
from toolcell.server.scopes import Caller, ScopeError, current_caller, needed_for
from toolcell.server.tokens import Tokens
from toolcell.server.views import ProblemEvent

PAGE_PREFIX = "/page/"

_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_REVOKED = "The token has been revoked, or its scopes have changed."
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_DATA_POLICY = "default-src 'none'; frame-ancestors 'none'; sandbox"
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class AccessControl:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # The page's own files are the same for everyone, and hold the form for signing in.
        is_page = scope["path"] == "/" or scope["path"].startswith(PAGE_PREFIX)
        send = _with_headers(send, _PAGE_POLICY if is_page else _DATA_POLICY)
        answer = self._app if is_page or scope["path"] == "/health" else self._admit
        await answer(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        caller = self._tokens.find(token.strip()) if scheme.lower() == "bearer" else None
        if caller is None:
            detail = "Send a known token, as `Authorization: Bearer TOKEN`."
            return await problem(401, detail, _CHALLENGE)(scope, receive, send)
        try:
            caller.require(needed_for(scope["method"], scope["path"]), "this request")
        except ScopeError as error:
            return await refuse_scope(error)(scope, receive, send)
        if self._open[caller.tenant] >= MAX_OPEN_REQUESTS:
            detail = f"A tenant may have {MAX_OPEN_REQUESTS} requests open. Close some event streams."
            return await problem(429, detail)(scope, receive, send)
        self._open[caller.tenant] += 1
        previous = current_caller.set(caller)
        try:
            await _until_revoked(caller, self._app, {**scope, "tenant": caller.tenant}, receive, send)
        except* BrokenResourceError:
            pass  # FastAPI raises this if a reader disconnects while an event is on its way to it.
        finally:
            current_caller.reset(previous)
            self._open[caller.tenant] -= 1


async def _until_revoked(caller: Caller, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """A revoked token can neither go on reading an event stream, nor complete a body that it has begun."""
    stream, is_open = CancelScope(), False

    async def receiving() -> Message:
        message = await receive()
        if caller.is_revoked and message["type"] == "http.request" and not is_open:
            raise HTTPException(401, _REVOKED, _CHALLENGE)
        return message

    async def sending(message: Message) -> None:
        nonlocal is_open
        await send(message)
        if message["type"] != "http.response.start":
            is_open = is_open and message.get("more_body", False)
            return
        is_open = True
        if Headers(raw=message["headers"]).get("content-type", "").startswith("text/event-stream"):
            caller.streams.add(stream.cancel)
            if caller.is_revoked:
                stream.cancel()

    try:
        with stream:
            await app(scope, receiving, sending)
    finally:
        caller.streams.discard(stream.cancel)
    if stream.cancel_called and is_open:
        last = ProblemEvent(status=401, detail=_REVOKED).model_dump_json()
        await send({"type": "http.response.body", "body": f"data: {last}\n\n".encode()})


def _with_headers(send: Send, policy: str) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [
                *message["headers"],
                *_HEADERS,
                (b"content-security-policy", policy.encode()),
            ]
        await send(message)

    return sending
