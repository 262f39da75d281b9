"""kombu's Redis transport, made to connect as the ledger does and to need no more of Redis than it must."""

import logging
import time
from collections.abc import Callable
from queue import Empty
from typing import Any

import kombu
from kombu.asynchronous import Hub
from kombu.transport import redis as kombu_redis
from pydantic_core import from_json
from redis import exceptions

from toolcell_runtime.ledger.endpoint import Endpoint
from toolcell_runtime.ledger.redis_errors import describe, is_passing

log = logging.getLogger(__name__)

INBOX = "inbox:"
"""Begins the name of a role's queue."""

_RESUBSCRIBE_SECONDS = 10
_MOST_PER_POP = 64


class _PubSub(kombu_redis.PrefixedRedisPubSub):  # type: ignore[misc]
    """An ACL such as &toolcell:* lets a user subscribe to channels by name, but not by a narrower pattern."""

    def psubscribe(self, names: list[str]) -> None:
        self.subscribe(names)

    def punsubscribe(self, names: list[str]) -> None:
        self.unsubscribe(names)


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    endpoint: Endpoint
    do_restore = False  # After a broken connection kombu would queue a running call again, or dump it.
    fanout_patterns = False
    _subscribe_at = 0.0
    _inbox = ""

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        wrapped = super()._connparams(asynchronous)["connection_class"]
        health = {"health_check_interval": self.health_check_interval}
        return {"db": 0, **health, **self.endpoint.options, "connection_class": wrapped}

    @kombu.utils.cached_property  # type: ignore[untyped-decorator]
    def subclient(self) -> _PubSub:
        return _PubSub(self.async_pool, global_keyprefix=self.global_keyprefix)

    def _brpop_start(self, timeout: float | None = None) -> None:
        """Each pop is a write that Redis syncs, so a role takes all that its queue has."""
        if not (inbox := self._inbox):
            super()._brpop_start(timeout)
            return
        self._in_poll, self._brpop_sent_at = self.client.connection, time.monotonic()
        name = self.global_keyprefix + inbox
        self._in_poll.send_command("BLMPOP", self.brpop_timeout, 1, name, "RIGHT", "COUNT", _MOST_PER_POP)

    def _brpop_read(self, **options: Any) -> Any:
        if not (inbox := self._inbox):
            return super()._brpop_read(**options)
        try:
            reply = self.client.connection.read_response()
        finally:
            self._in_poll = None
        if not reply:
            raise Empty
        for message in reply[1]:
            try:
                self.connection._deliver(from_json(message.decode(errors="replace")), inbox)
            except (ValueError, LookupError, TypeError) as error:  # The rest have left the queue too.
                log.error("A damaged message was dropped. Its work will be sent again. %r", error)
        return True

    def basic_consume(self, queue: str, *args: Any, **kwargs: Any) -> Any:
        if queue.startswith(INBOX):
            self._inbox = queue
        return super().basic_consume(queue, *args, **kwargs)

    def _subscribe(self) -> None:
        if time.monotonic() >= self._subscribe_at:
            super()._subscribe()

    def _receive(self) -> Any:
        try:
            return super()._receive()
        except exceptions.ResponseError:  # A full Redis 8 refuses subscriptions. Work goes on without them.
            self._in_listen, self._subscribe_at = None, time.monotonic() + _RESUBSCRIBE_SECONDS

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        if self.typeof(exchange).type != "fanout":
            super()._queue_bind(exchange, routing_key, pattern, queue)
            return
        # Nothing reads the record that kombu would keep of a subscription, and a full Redis refuses it.
        self._fanout_queues[queue] = exchange, ""
        self._expires.pop(queue, None)

    def _size(self, queue: str) -> int:
        """kombu asks in a transaction, which a full Redis refuses."""
        with self.conn_or_acquire() as client:
            return int(client.llen(queue))


class _Hub(Hub):  # type: ignore[misc]
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:
        """kombu adds its sockets again before every poll, at a system call each."""
        if self.readers.get(fd) != (callback, args):
            super().add_reader(fd, callback, *args)


class _Pool(kombu.connection.ConnectionPool):  # type: ignore[misc]
    def new(self) -> kombu.Connection:
        return self.connection.clone()  # kombu's own pool would forget the connection's class.


def connection_type(endpoint: Endpoint) -> type[kombu.Connection]:
    """In place of kombu's `Connection`. It ignores the address in its URL."""

    class Reconnecting(endpoint.connection_class(is_async=False)):  # type: ignore[misc]
        def read_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().read_response(*args, **kwargs)
            except exceptions.ResponseError as error:
                if isinstance(error, exceptions.NoPermissionError):
                    log.error("%s", describe(error, endpoint.name))
                if not is_passing(error):
                    raise
                self.disconnect()  # Behind a proxy, only a new connection finds the new primary.
                raise exceptions.ConnectionError(str(error)) from error

    class Channel(_Channel):
        connection_class = connection_class_ssl = Reconnecting

    class Transport(kombu_redis.Transport):  # type: ignore[misc]
        pass

    class Connection(kombu.Connection):  # type: ignore[misc]
        requires_hub = _Hub

        def get_transport_cls(self) -> type[Transport]:
            return Transport

        def Pool(self, limit: int | None = None, **options: Any) -> _Pool:
            return _Pool(self, limit, **options)

    Channel.endpoint, Transport.Channel = endpoint, Channel
    return Connection
