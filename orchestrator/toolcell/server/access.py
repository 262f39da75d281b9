"""Middleware that checks each request's token, limits a tenant's open requests, and adds security headers.

The token is checked here and not in the routes, so that a new route is closed unless it is listed below,
and a stranger's upload is never read. Only a header carries it. With no cookie, and no CORS, another
site can make a browser send requests but never authorised ones.
"""

from collections import Counter

from anyio import BrokenResourceError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolcell.server.limits import MAX_OPEN_REQUESTS
from toolcell.server.problems import problem
from toolcell.server.tokens import Tokens

PAGE_PREFIX = "/page/"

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
        tenant = self._tokens.tenant_of(token.strip()) if scheme.lower() == "bearer" else None
        if tenant is None:
            detail = "Send a known token, as `Authorization: Bearer TOKEN`."
            await problem(401, detail, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        elif self._open[tenant] >= MAX_OPEN_REQUESTS:
            detail = f"A tenant may have {MAX_OPEN_REQUESTS} requests open. Close some event streams."
            await problem(429, detail)(scope, receive, send)
        else:
            self._open[tenant] += 1
            try:
                await self._app({**scope, "tenant": tenant}, receive, send)
            except* BrokenResourceError:
                pass  # FastAPI raises this if a reader disconnects while an event is on its way to it.
            finally:
                self._open[tenant] -= 1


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
