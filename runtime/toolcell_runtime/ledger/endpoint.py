"""What TOOLCELL_REDIS_URL says: one Redis, or the Sentinels that know which Redis is the primary."""

import math
import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
import redis.asyncio

from toolcell_proto.errors import UsageError
from toolcell_runtime.ledger import sentinel

_URL = re.compile(
    r"(?P<scheme>rediss?)(?P<sentinel>\+sentinel)?://(?P<user>[^/?#]*@)?(?P<hosts>[^/?#]*)"
    r"(?P<path>[^?#]*)\??(?P<query>[^#]*)"
)
_SENTINEL_FORM = "redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/SERVICE"
_SENTINEL_PORT = 26379
_REPLICA_TIMEOUT_SECONDS = 30
_DEFAULTS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": 20,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "driver_info": None,  # Announcing the library's version costs a search of the installed packages.
}


class Endpoint:
    def __init__(self, url: str) -> None:
        if not (parts := _URL.match(url)):
            raise UsageError(
                "TOOLCELL_REDIS_URL must look like redis://:PASSWORD@HOST:6379/0 or "
                f"{_SENTINEL_FORM}, with rediss for TLS."
            )
        self.name = parts["hosts"]
        """For messages. It has no password."""
        self.has_tls = parts["scheme"] == "rediss"
        self.service: sentinel.Service | None = None
        self._replica_timeout_seconds = 0.0
        try:
            self._parse(parts)
            self.make_connection(is_async=False)
        except (TypeError, ValueError, redis.RedisError):
            raise UsageError(
                "TOOLCELL_REDIS_URL has a bad port or option. Percent-encode any / ? # or @ in its password."
            ) from None

    def connection_class(self, *, is_async: bool) -> Any:
        library: Any = redis.asyncio if is_async else redis
        plain = library.SSLConnection if self.has_tls else library.Connection
        return sentinel.following(self.service, plain) if self.service else plain

    def make_connection(self, *, is_async: bool) -> Any:
        """One of redis-py's, which connects when it is first used."""
        return self.connection_class(is_async=is_async)(**self.options)

    def replica_terms(self, connection: Any) -> dict[str, Any]:
        """For replicas.lua: which primary this connection is to, and how long it must wait for a replica."""
        if not self.service:
            return {"timeout_ms": self._replica_timeout_seconds * 1000}
        address = connection.host, connection.port
        return {
            "primary": f"{connection.host}:{connection.port}",
            "timeout_ms": sentinel.watch(self.service).replica_timeout_ms(address),
        }

    def _parse(self, parts: re.Match[str]) -> None:
        query, hosts, path = dict(parse_qsl(parts["query"])), parts["hosts"], parts["path"]
        if not parts["sentinel"]:
            self._replica_timeout_seconds = float(query.pop("replica_timeout", _REPLICA_TIMEOUT_SECONDS))
            if not 0 < self._replica_timeout_seconds < math.inf:
                raise ValueError
            self.options = _parse_options(f"{parts['scheme']}://{parts['user'] or ''}{hosts}{path}", query)
            return
        name, _, db = path.strip("/").partition("/")
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not name or not all(each.hostname for each in addresses):
            raise UsageError(f"TOOLCELL_REDIS_URL must name its Sentinels and its service: {_SENTINEL_FORM}.")
        login = {field: query.pop(f"sentinel_{field}", None) for field in ("username", "password")}
        self.options = _parse_options(f"{parts['scheme']}://{parts['user'] or ''}/{int(db or 0)}", query)
        tls = {option: value for option, value in self.options.items() if option.startswith("ssl_")}
        self.service = sentinel.Service(
            unquote(name),
            tuple((each.hostname or "", each.port or _SENTINEL_PORT) for each in addresses),
            tuple({**login, **tls, "ssl": self.has_tls}.items()),
        )
        self.name = f"{hosts}/{name}"


def _parse_options(url: str, query: dict[str, str]) -> dict[str, Any]:
    options = _DEFAULTS | redis.connection.parse_url(f"{url}?{urlencode(query)}")  # type: ignore[no-untyped-call]
    for of_a_pool in ("connection_class", "max_connections"):
        options.pop(of_a_pool, None)
    return options  # type: ignore[no-any-return]
