"""What the gate changes in the heads of requests to a bound host, and of their replies. It does no I/O.

No message here quotes a request or a reply, since those may hold a value.
"""

import base64
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from urllib.parse import quote

import h11

from toolcell_proto.hosts import Host
from toolcell_workers.network.echoes import ReplyBody, echoes_of
from toolcell_workers.secrets import BoundSecret

Headers = list[tuple[bytes, bytes]]

_ABSOLUTE_TARGET = re.compile(rb"(?i)https?://([^/?]*)/?(.*)")
_BASIC = re.compile(rb"(?i)basic +([A-Za-z0-9+/]+)=*")
# Each copy of a value takes the worker's memory, and each login has to be searched for in the reply.
_MAX_FILLS, _MAX_LOGIN_BYTES = 16, 2048
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")
# With these, a tool could ask for its echo in a form in which the gate would not find it.
_NOT_PASSED_ON = {b"accept-encoding", b"accept-charset", b"te", b"upgrade", b"http2-settings"}


class HttpRefusal(Exception):
    """The gate answers in the server's place, and closes the connection."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Rewriter:
    """For one connection, which has one request under way at a time."""

    def __init__(
        self,
        host: Host,
        secrets: Sequence[BoundSecret],
        note: Callable[[str], None],
        *,
        is_encrypted: bool,
        is_private: bool,
    ) -> None:
        """`secrets` are all the bound ones that the tool has, whatever their hosts."""
        self._host, self._note = host, note
        self._default_port = 443 if is_encrypted else 80
        self._may_send = is_encrypted or is_private
        self._granted = {secret.placeholder: secret for secret in secrets}
        self._placeholders = re.compile(b"|".join(map(re.escape, self._granted)))
        self._secrets = tuple(secret for secret in secrets if secret.is_for(host))
        self._logins: list[tuple[bytes, bytes]] = []
        self._fill_count, self._has_authorization = 0, False
        self.must_close = False
        """Whether the connection has to end after the reply that is due."""
        self._body_tail = b""
        self.echoes = echoes_of(self._secrets)
        self.subject = f"{host.name}, to which {', '.join(each.name for each in self._secrets)} is bound"

    def request(self, request: h11.Request) -> h11.Request:
        """Raises HttpRefusal."""
        if request.http_version >= b"2":
            raise HttpRefusal(
                505, f"The gate carries only HTTP/1.1, and no HTTP/2 or gRPC, to {self.subject}"
            )
        if request.method == b"CONNECT" or b"websocket" in _field(request, b"upgrade"):
            raise HttpRefusal(501, f"The gate carries no WebSocket or tunnel to {self.subject}")
        if _field(request, b"content-length") and _field(request, b"transfer-encoding"):
            raise HttpRefusal(400, "A request cannot have both Content-Length and Transfer-Encoding")
        self.check_name(_field(request, b"host"), self._default_port)
        target = request.target
        if absolute := _ABSOLUTE_TARGET.fullmatch(target):
            self.check_name(absolute[1], self._default_port)
            target = b"/" + absolute[2]
        elif not target.startswith(b"/") and target != b"*":
            raise HttpRefusal(400, "A request's target must be a path or an HTTP URL")

        self._logins, self._fill_count, self._body_tail = [], 0, b""
        self._has_authorization = bool(_field(request, b"authorization"))
        path, mark, query = target.partition(b"?")
        self._note_unfilled(path, "path")
        query = self._fill(query, lambda secret: quote(secret.value, safe="").encode())
        headers = [(b"Accept-Encoding", b"identity")]
        for name, value in request.headers.raw_items():
            if name.lower() == b"range" and b"bytes" in value.lower():
                self._note(f"Range is ignored for {self.subject}, so the whole was sent")
            elif name.lower() not in _NOT_PASSED_ON:
                headers.append((name, self._fill_header(value)))
        self.echoes = echoes_of(self._secrets, tuple(self._logins))
        return h11.Request(method=request.method, target=path + mark + query, headers=headers)

    def watch_body(self, data: bytes) -> None:
        """A body is passed on as it is, since that is what a host is most likely to store or publish."""
        data = self._body_tail + data
        self._note_unfilled(data, "body")
        # A server that leaves a body unread parses it as the next request. That could name another site,
        # and take in the request that really follows, with its value, as its own body.
        self.must_close |= b"http/" in data.lower()
        self._body_tail = data[-max(len(secret.placeholder) for secret in self._secrets) :]

    def reply(self, reply: h11.Response, *, has_body: bool) -> tuple[Headers, ReplyBody]:
        """The headers for the tool, and what to pass the body through. Raises HttpRefusal."""
        encoding = _field(reply, b"content-encoding").removeprefix(b"identity") if has_body else b""
        if encoding not in ReplyBody.ENCODINGS:
            raise HttpRefusal(502, f"The gate cannot decode the Content-Encoding sent by {self.subject}")
        if reply.status_code == 206 and b"bytes" in (_field(reply, b"content-range") or b"bytes"):
            raise HttpRefusal(502, f"The gate delivers no range of bytes from {self.subject}")
        if reply.status_code in (401, 403) and self._has_authorization and not self._fill_count:
            self._note(
                f"A request was turned down by {self.subject}. Its Authorization had no placeholder. "
                "A signature made from a placeholder is wrong, so a key that signs cannot be bound"
            )
        dropped = {b"accept-ranges", b"transfer-encoding"}
        if has_body:  # It may change its length.
            dropped |= {b"content-length", b"content-encoding"}
        kept = [(name, value) for name, value in reply.headers.raw_items() if name.lower() not in dropped]
        return self.clean(kept), ReplyBody(self.echoes, encoding)

    def clean(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        return [(self.echoes.remove(name), self.echoes.remove(value)) for name, value in headers]

    def check_name(self, authority: bytes, default_port: int | None) -> None:
        """One address may serve many sites, and the name decides which of them would get the secret."""
        with suppress(ValueError):
            named = Host.parse(authority.decode("ascii"))
            if Host(named.name, named.port or default_port) == self._host:
                return
        raise HttpRefusal(
            421, f"A request on a connection to {self._host} must name that host, as a secret is bound to it"
        )

    def _fill_header(self, value: bytes) -> bytes:
        if basic := _BASIC.fullmatch(value):
            with suppress(ValueError):
                login = base64.b64decode(basic[1] + b"==")
                if (filled := self._fill(login, lambda secret: secret.value)) != login:
                    if len(login) > _MAX_LOGIN_BYTES:
                        raise HttpRefusal(
                            400, f"A login with a placeholder may have at most {_MAX_LOGIN_BYTES:,} bytes"
                        )
                    self._logins.append((made := base64.b64encode(filled), value[basic.start(1) :]))
                    return b"Basic " + made
        return self._fill(value, _as_header)

    def _fill(self, text: bytes, spell: Callable[[BoundSecret], bytes]) -> bytes:
        """In one pass, so that a value is never read as part of a placeholder."""

        def replace(match: re.Match[bytes]) -> bytes:
            secret = self._granted[match[0]]
            if secret not in self._secrets:
                self._note(f"{secret.name} is not bound to {self._host}, which got only its placeholder")
                return match[0]
            if not self._may_send:
                raise HttpRefusal(403, f"{secret.name} is not sent over plain HTTP. Use https://")
            self._fill_count += 1
            if self._fill_count > _MAX_FILLS:
                raise HttpRefusal(400, f"A request may have at most {_MAX_FILLS} placeholders of secrets")
            return spell(secret)

        return self._placeholders.sub(replace, text)

    def _note_unfilled(self, data: bytes, place: str) -> None:
        for secret in self._secrets:
            if secret.placeholder in data:
                self._note(
                    f"The {place} of a request to {self._host.name} held the placeholder of {secret.name}, "
                    "which was sent as it is. The gate fills in only headers and the query"
                )


def _as_header(secret: BoundSecret) -> bytes:
    if _CONTROL_CHARACTER.search(secret.value):
        raise HttpRefusal(
            400, f"{secret.name} has a line break or a control character, so it cannot be sent in a header"
        )
    return secret.value


def _field(message: h11.Request | h11.Response, name: bytes) -> bytes:
    return b",".join(value for each, value in message.headers if each == name).lower()
