"""Connections that go to the primary that the Sentinels name, and are cut when they name another.

redis-py's own Sentinel support asks only as it connects, so a read would go on waiting for a frozen primary.
Here one thread in each process keeps asking, for as long as the process has a connection open.
"""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

Address = tuple[str, int]

_ASK_SECONDS = 0.25
_TIMEOUT_SECONDS = 1
_MARGIN_MS = 5000  # For a Sentinel to notice, after its `down-after-milliseconds`, that it is cut off.


class SentinelRefusedError(exceptions.RedisError):
    """Its message completes "Redis at ADDRESS"."""


class NoSentinelError(exceptions.ConnectionError):
    pass


@dataclass(frozen=True)
class Service:
    name: str
    sentinels: tuple[Address, ...]
    options: tuple[tuple[str, Any], ...] = field(repr=False, hash=False)
    """For the connections to the Sentinels."""


class _Answer(NamedTuple):
    primary: Address
    epoch: int
    """Rises with each failover."""
    down_after_ms: int
    has_quorum: bool
    is_up: bool


class Watch:
    def __init__(self, service: Service) -> None:
        self._name = service.name
        options = {
            "retry": Retry(NoBackoff(), 0),
            **dict(service.options),
            **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS),
        }
        self._sentinels: list[Any] = [
            redis.Redis(host, port, **options, protocol=2, driver_info=None, decode_responses=True)
            for host, port in service.sentinels
        ]
        self._answer: _Answer | None = None
        self._asked_at = 0.0
        self._open: WeakKeyDictionary[Any, tuple[Address, Callable[[], object]]] = WeakKeyDictionary()
        """Where each connection goes, and how another thread cuts it."""
        self._is_running = False
        self._asking, self._lock = threading.Lock(), threading.Lock()

    def primary(self) -> Address:
        if not self._is_running:
            self._refresh()
        assert self._answer
        return self._answer.primary

    def replica_timeout_ms(self, primary: Address) -> int | None:
        """None while the Sentinels may be replacing this primary, which must then not go on alone."""
        answer = self._answer
        if answer and answer.primary == primary and answer.has_quorum and answer.is_up:
            return answer.down_after_ms + _MARGIN_MS
        return None

    def add(self, connection: Any, cut: Callable[[], object]) -> None:
        with self._lock:
            self._open[connection] = (connection.host, connection.port), cut
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="sentinel", daemon=True).start()

    def discard(self, connection: Any) -> None:
        """It takes no lock, since the garbage collector can call it in any thread, at any moment."""
        self._open.pop(connection, None)

    def _run(self) -> None:
        while True:
            time.sleep(_ASK_SECONDS)
            self._refresh()
            with self._lock:
                for connection in filter(None, (reference() for reference in self._open.keyrefs())):
                    address, cut = self._open.get(connection, (None, None))
                    if cut and address != self.primary():
                        self.discard(connection)
                        with suppress(OSError, RuntimeError):  # Its socket or its event loop has closed.
                            cut()
                if not self._open:
                    self._is_running = False
                    return

    def _refresh(self) -> None:
        """Work goes on while the Sentinels are away, with the primary that they last named."""
        with self._asking:
            if self._answer and time.monotonic() - self._asked_at < _ASK_SECONDS:
                return
            try:
                self._answer = self._ask_all()
            except exceptions.RedisError:
                if not self._answer:
                    raise
                self._answer = self._answer._replace(has_quorum=False)
            self._asked_at = time.monotonic()

    def _ask_all(self) -> _Answer:
        """Believes the first Sentinel that reaches most of the others, or else the latest news."""
        answers, errors = [], []
        for sentinel in self._sentinels.copy():
            try:
                answer = self._ask(sentinel)
                if answer.has_quorum:
                    return answer
                answers.append(answer)
            except exceptions.RedisError as error:
                errors.append(error)
            sentinel.connection_pool.disconnect()
            self._sentinels.append(self._sentinels.pop(0))
        if not answers:
            refusals = (error for error in errors if isinstance(error, SentinelRefusedError))
            raise next(refusals, NoSentinelError(f"no Sentinel answers: {errors[-1]}"))
        if self._answer:
            answers.append(self._answer._replace(has_quorum=False))
        return max(answers, key=lambda answer: answer.epoch)

    def _ask(self, sentinel: Any) -> _Answer:
        pipeline = sentinel.pipeline(transaction=False)
        pipeline.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", self._name)
        pipeline.execute_command("SENTINEL MASTER", self._name)
        pipeline.execute_command("SENTINEL", "CKQUORUM", self._name)
        try:
            address, state, quorum = replies = pipeline.execute(raise_on_error=False)
        except exceptions.AuthenticationError:
            raise SentinelRefusedError(
                "has Sentinels that refused the password. Theirs goes in TOOLCELL_REDIS_URL as "
                "?sentinel_password=PASSWORD, with sentinel_username if they have users."
            ) from None
        if address is None:
            raise SentinelRefusedError(
                f"has Sentinels that know no service {self._name!r}. `SENTINEL MASTERS` lists the names."
            )
        for reply in replies:
            if isinstance(reply, exceptions.RedisError) and not str(reply).startswith("NOQUORUM"):
                raise SentinelRefusedError(
                    f"did not answer as Sentinel does ({reply}). Give the Sentinels' own ports, and let "
                    "their user run SENTINEL MASTER, GET-MASTER-ADDR-BY-NAME and CKQUORUM."
                )
        return _Answer(
            primary=address,
            epoch=state["config-epoch"],
            down_after_ms=state["down-after-milliseconds"],
            has_quorum=not isinstance(quorum, exceptions.RedisError),
            is_up=not state["is_sdown"],
        )


_watches: dict[tuple[int, Service], Watch] = {}


def watch(service: Service) -> Watch:
    name = os.getpid(), service  # A thread does not survive a fork.
    return _watches.get(name) or _watches.setdefault(name, Watch(service))


@cache
def following(service: Service, plain: Any) -> Any:
    """One of redis-py's classes of connection, made to follow the service's primary."""

    class Blocking(plain):  # type: ignore[misc]
        def _connect(self) -> socket.socket:
            self.host, self.port = watch(service).primary()
            # A TLS handshake cannot be cut, so it gets only the time for connecting.
            timeout, self.socket_timeout = self.socket_timeout, self.socket_connect_timeout  # type: ignore[has-type]
            try:
                opened: socket.socket = super()._connect()
            finally:
                self.socket_timeout = timeout
            opened.settimeout(timeout)
            # Beneath TLS, whose state belongs to the thread that is reading.
            watch(service).add(self, partial(socket.socket.shutdown, opened, socket.SHUT_RDWR))
            return opened

        def disconnect(self, *args: Any, **kwargs: Any) -> None:
            watch(service).discard(self)
            super().disconnect(*args, **kwargs)

    class Async(plain):  # type: ignore[misc]
        async def _connect(self) -> None:
            self.host, self.port = await asyncio.to_thread(watch(service).primary)
            await super()._connect()
            loop, transport = asyncio.get_running_loop(), self._writer.transport
            watch(service).add(self, partial(loop.call_soon_threadsafe, transport.abort))

        async def disconnect(self, *args: Any, **kwargs: Any) -> None:
            watch(service).discard(self)
            await super().disconnect(*args, **kwargs)

    return Blocking if issubclass(plain, redis.Connection) else Async
