"""Connections to Redis.

Code that clients share is written once, as coroutines over a `Link`. A `BlockingLink` never suspends them,
so `run_now` finishes them with no event loop; an `AsyncLink` suspends them as usual.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import ExponentialWithJitterBackoff

from toolcell_proto.errors import UsageError
from toolcell_proto.ledger.script import Command, explain, key, source

T = TypeVar("T")

# About a minute in all, which outlasts a restart of Redis. Every command that we send is safe to repeat.
_RETRIES = 120
_BACKOFF = ExponentialWithJitterBackoff(base=0.02, cap=0.5)
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": 20,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "max_connections": 10_000,  # Each waiting caller and each open event stream holds one.
}


class Link(Protocol):
    async def send(self, command: Command) -> Any: ...

    async def offload(self, function: Callable[[], T]) -> T:
        """Run something that blocks, without holding up an event loop."""

    async def close(self) -> None: ...


class BlockingLink:
    def __init__(self, url: str) -> None:
        self.url = url
        self._redis = redis.Redis.from_pool(
            _pool(redis.ConnectionPool, url, retry=redis.retry.Retry(_BACKOFF, _RETRIES))
        )
        self._redis.response_callbacks.clear()

    def execute(self, command: Command) -> Any:
        try:
            try:
                return self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
            except redis.exceptions.NoScriptError:
                return self._redis.execute_command(*_with_source(command))  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            raise explain(error, self.url) from None

    async def send(self, command: Command) -> Any:
        return self.execute(command)

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def close(self) -> None:
        self._redis.close()


class AsyncLink:
    def __init__(self, url: str) -> None:
        self.url = url
        self._redis = redis.asyncio.Redis.from_pool(
            _pool(redis.asyncio.ConnectionPool, url, retry=redis.asyncio.retry.Retry(_BACKOFF, _RETRIES))
        )
        self._redis.response_callbacks.clear()

    async def send(self, command: Command) -> Any:
        try:
            try:
                return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
            except redis.exceptions.NoScriptError:
                return await self._redis.execute_command(*_with_source(command))  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            raise explain(error, self.url) from None

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def close(self) -> None:
        await self._redis.aclose()


def identify(url: str) -> str:
    """The ledger's own id. A wrong address or password fails at once here, where a link would retry."""
    while_loading = redis.retry.Retry(_BACKOFF, _RETRIES, (redis.exceptions.BusyLoadingError,))
    try:
        with redis.Redis.from_pool(_pool(redis.ConnectionPool, url, retry=while_loading)) as connection:
            while not (found := connection.get(key("id"))):
                connection.set(key("id"), os.urandom(8).hex(), nx=True)
            return str(found, "ascii")
    except redis.RedisError as error:
        raise explain(error, url) from None


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise RuntimeError("A coroutine over a blocking link must not suspend.")


def _with_source(command: Command) -> Command:
    """The same operation for a Redis that does not know the script yet, and will from then on."""
    return ("EVAL", source(), *command[2:])


def _pool(kind: Any, url: str, **options: Any) -> Any:
    if not url.startswith(("redis://", "rediss://")):
        raise UsageError(
            "TOOLCELL_REDIS_URL must look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS."
        )
    try:
        return kind.from_url(url, **_OPTIONS, **options)
    except ValueError:
        raise UsageError(
            "TOOLCELL_REDIS_URL has a bad port or option. Percent-encode any / ? # or @ in its password."
        ) from None
