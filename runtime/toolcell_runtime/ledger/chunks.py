"""Large data in Redis, as a hash of numbered chunks. Redis serves nobody else while it moves one."""

from collections.abc import Awaitable, Callable
from typing import Any

from toolcell_runtime.ledger.script import Command


def split(data: bytes, chunk_bytes: int) -> list[tuple[int, memoryview]]:
    """The chunks with their numbers, in the order for writing. Chunk 0 is last, and marks the hash whole."""
    view, starts = memoryview(data), range(0, len(data), chunk_bytes)
    return [(start // chunk_bytes, view[start : start + chunk_bytes]) for start in reversed(starts)]


async def read(send: Callable[[Command], Awaitable[Any]], name: str) -> bytes | None:
    """None if the hash is missing, or is being written or deleted."""
    count = await send(("HLEN", name))
    chunks = [await send(("HGET", name, number)) for number in range(count)]
    return b"".join(chunks) if chunks and None not in chunks else None
