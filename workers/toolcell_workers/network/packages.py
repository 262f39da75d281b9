"""Serves the operator's package indexes to a sandbox, read-only, as the host `PACKAGE_INDEX`.

A sandbox chooses a project's name and one of the files that the index lists for it. No URL, header or
body of its request is passed on, and no URL, header or error text of the index's comes back.
"""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from subprocess import SubprocessError
from urllib.parse import unquote

import h11
import httpx2
from packaging.utils import canonicalize_name

from toolcell_proto.limits import MB
from toolcell_proto.spans import Attributes
from toolcell_proto.wire.allowlist import MAX_HEAD_BYTES
from toolcell_workers.network.indexes import Index, find_indexes
from toolcell_workers.network.listings import FILE_NAME, HTML, JSON, Link, read_page, write_page

MAX_PAGE_BYTES = 64 * MB
_PAGES_AT_ONCE = 4
_MAX_REDIRECTS = 10
_SILENCE_SECONDS = 60
_MAX_REMEMBERED_LINKS = 20_000
_REMEMBER_SECONDS = 60  # A link may be signed for a short time, and an idle session should hold nothing.
_CHUNK_BYTES = 128 * 1024

_PROJECT = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,200}[A-Za-z0-9])?"
_PATH = re.compile(rf"/simple/(?P<page>{_PROJECT})/?|/files/(?P<project>{_PROJECT})/(?P<file>{FILE_NAME})")

Send = Callable[[h11.Event], Awaitable[None]]


class Failure(Exception):
    """The sandbox gets its status. Installers retry a 502, so a failure that would last is a 424."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.is_passing = status == HTTPStatus.BAD_GATEWAY


class PackageProxy:
    """It belongs to one gate, and to that gate's event loop."""

    _paths = _PATH
    _configuration = "uv's configuration"

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._client: httpx2.AsyncClient | None = None
        self._pages = asyncio.Semaphore(_PAGES_AT_ONCE)
        self._listed: dict[str, tuple[Index, dict[str, str]]] = {}
        """By recent project: the index that has it, and its files' URLs by their names."""

    async def serve(self, connection: socket.socket, attributes: Attributes) -> None:
        """Answer one request. After a failure in mid-body, the client sees that the body is short."""
        loop, http = asyncio.get_running_loop(), h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        with suppress(OSError, h11.ProtocolError):
            while (request := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await loop.sock_recv(connection, MAX_HEAD_BYTES))
            if not isinstance(request, h11.Request):
                return
            wants_body = request.method != b"HEAD"

            async def send(event: h11.Event) -> None:
                if isinstance(event, h11.Response):
                    attributes["http.response.status_code"] = event.status_code
                if wants_body or not isinstance(event, h11.Data):
                    await loop.sock_sendall(connection, http.send(event) or b"")

            try:
                await self._answer(request, send, attributes)
            except Failure as failure:
                if failure.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                    self._note(str(failure))
                if http.our_state is not h11.SEND_RESPONSE:
                    return
                await _send_whole(send, failure.status, "text/plain", f"{failure}\n".encode())
            await send(h11.EndOfMessage())

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    async def _answer(self, request: h11.Request, send: Send, attributes: Attributes) -> None:
        if request.method not in (b"GET", b"HEAD"):
            raise Failure(405, "The package index can only be read")
        if not (path := self._paths.fullmatch(unquote(request.target.decode("latin-1")))):
            raise Failure(404, "The package index serves only projects' pages and the files listed there")
        attributes["url.path"] = path[0]
        project = self._normalise(path["page"] or path["project"])
        if path["file"]:
            return await self._send_file(request.method.decode(), project, path["file"], send)
        takes_json = any(name == b"accept" and JSON.encode() in value for name, value in request.headers)
        content_type = JSON if takes_json else HTML
        async with self._pages:  # Held while sending too, since a page is whole in memory.
            return await _send_whole(send, 200, content_type, await self._fetch_page(project, content_type))

    def _normalise(self, project: str) -> str:
        return canonicalize_name(project)

    async def _send_file(self, method: str, project: str, name: str, send: Send) -> None:
        filename = name.removesuffix(".metadata")
        if project not in self._listed:
            async with self._pages:
                await self._fetch_page(project, JSON)
        index, urls = self._listed[project]
        if filename not in urls:
            raise Failure(404, f"The package index lists no {filename}")
        path, mark, query = urls[filename].partition("?")
        url = path + name.removeprefix(filename) + mark + query
        async with self._open(method, url, index, {"Accept-Encoding": "identity"}) as reply:
            headers = {"Content-Type": "application/octet-stream"}
            for header in ("Content-Length", "Content-Encoding"):
                if header in reply.headers:
                    headers[header] = reply.headers[header]
            await send(_head(200, headers))
            async for chunk in reply.aiter_raw():
                await send(h11.Data(chunk))

    async def _fetch_page(self, project: str, content_type: str) -> bytes:
        return write_page(project, await self.list_files(project), content_type)

    async def list_files(self, project: str) -> list[Link]:
        """From the first index that has the project, so that a public name cannot shadow a private one."""
        try:
            indexes = await asyncio.to_thread(find_indexes)
        except SubprocessError:
            raise Failure(424, "uv cannot read its configuration on the worker") from None
        for index in indexes:
            url = f"{index.url}{project}/{'index.html' if index.url.scheme == 'file' else ''}"
            try:
                page, given_type, url = await self._download_page(
                    index, project, url, f"{JSON}, text/html;q=0.1"
                )
                links = read_page(page, given_type, url)
            except ValueError:
                raise Failure(424, f"The package index's page for {project} cannot be read") from None
            except Failure as failure:
                if failure.status == HTTPStatus.NOT_FOUND:
                    continue
                raise
            self._remember(project, index, {link.filename: link.url for link in links})
            return links
        raise Failure(404, f"The package index has no project {project}")

    async def _download_page(
        self, index: Index, project: str, url: str, accept: str
    ) -> tuple[bytes, str, str]:
        async with self._open("GET", url, index, {"Accept": accept}) as reply:
            page = bytearray()
            async for chunk in reply.aiter_bytes():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    raise Failure(424, f"The index's page for {project} is over {MAX_PAGE_BYTES // MB} MB")
            return bytes(page), reply.headers.get("Content-Type", ""), str(reply.url)

    def _remember(self, project: str, index: Index, urls: dict[str, str]) -> None:
        if sum(len(known) + 1 for _, known in self._listed.values()) > _MAX_REMEMBERED_LINKS:
            self._listed.clear()
        if not self._listed:
            asyncio.get_running_loop().call_later(_REMEMBER_SECONDS, self._listed.clear)
        self._listed[project] = (index, urls)

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, index: Index, headers: dict[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        """A successful reply, after any redirects. The login goes only to the index's own origin."""
        try:
            target = httpx2.URL(url)
            if target.scheme == index.url.scheme == "file":
                yield _read_local_file(target)
                return
            self._client = self._client or _new_client()
            for _ in range(_MAX_REDIRECTS):
                is_own = _origin(target) == _origin(index.url)
                login = index.login if is_own else None
                request = self._client.build_request(method, target, headers=headers)
                if is_own and index.token:
                    request.headers["Authorization"] = f"Bearer {index.token}"
                async with aclosing(await self._client.send(request, auth=login, stream=True)) as reply:
                    if not reply.next_request:
                        is_ignored = reply.status_code in index.ignored_statuses
                        _check_status(
                            HTTPStatus.NOT_FOUND if is_ignored else reply.status_code, self._configuration
                        )
                        yield reply
                        return
                    target = reply.next_request.url
            raise Failure(424, "The operator's package index redirects without end")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                reason = "The index's certificate is not trusted. The operator can set SSL_CERT_FILE"
                raise Failure(424, reason) from None
            raise Failure(502, f"Cannot reach the operator's package index: {type(error).__name__}") from None


def _new_client() -> httpx2.AsyncClient:
    try:
        # No limit of its own is needed, since the gate limits connections.
        return httpx2.AsyncClient(timeout=_SILENCE_SECONDS, limits=httpx2.Limits(max_keepalive_connections=8))
    except (OSError, ValueError, ImportError):
        raise Failure(424, "The worker's SSL_CERT_FILE or proxy variables cannot be used") from None


def _check_status(status: int, configuration: str = "") -> None:
    if status == HTTPStatus.NOT_FOUND:
        raise Failure(404, "The package index has no such file")
    if status != HTTPStatus.OK:
        advice = f". The operator can check its login in {configuration}" if status in (401, 403) else ""
        is_passing = status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS
        raise Failure(502 if is_passing else 424, f"The operator's package index answered {status}{advice}")


def _read_local_file(url: httpx2.URL) -> httpx2.Response:
    async def chunks() -> AsyncIterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    path = Path(url.path)
    _check_status(200 if path.is_file() else 404)
    return httpx2.Response(200, content=chunks(), request=httpx2.Request("GET", url))


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _head(status: int, headers: dict[str, str]) -> h11.Response:
    fields = [*headers.items(), ("Connection", "close")]
    return h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=fields)


async def _send_whole(send: Send, status: int, content_type: str, body: bytes) -> None:
    await send(_head(status, {"Content-Type": content_type, "Content-Length": str(len(body))}))
    await send(h11.Data(body))
