"""Keeps large values out of the ledger's records.

A record is JSON text. In a large one, part or all of the text is replaced by a reference: a value's name
between two marks, which JSON itself never holds. The value is in the file store if the roles share one, and
otherwise in Redis, in chunks. A reader that cannot reach the store has a role relay the value through Redis.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from toolcell_proto.calls import Call, Load
from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger import chunks
from toolcell_runtime.ledger.connection import PATIENCE_SECONDS, Connection
from toolcell_runtime.ledger.script import DAMAGED, DamagedValueError, key, operation
from toolcell_runtime.store.objects import DamagedObjectError, FileStore, MissingObjectError, sha256

log = logging.getLogger(__name__)

INLINE_BYTES = 16_384
MARK = b"\x1f"

_IN_REDIS = "redis"
_LOST = b"?"  # What is relayed in place of a value that the store has lost.
_UNREADABLE = b"!"  # The same, for a store that does not answer.
_CHUNK_BYTES = 256 * 1024 - 64  # With its header, it fills one of the allocator's sizes.
_SHARED_BYTES = 4096  # A smaller part of a large record is not worth a value of its own.
_READS_IN_FLIGHT = 16
_DELETIONS = 1000
_PROBE_SECONDS = 30
_RELAY_SECONDS = 60


class Account(NamedTuple):
    """Whose a value is. It is deleted with the job or the call that has this id."""

    id: str
    tenant: str
    stack: str | None = None
    kind: str | None = None
    """These two are set for a submission's draft, which is held to its tenant's limits."""


class Values:
    def __init__(
        self,
        connection: Connection,
        store: FileStore | None = None,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._connection = connection
        self.send = partial(connection.send, patience_seconds=patience_seconds)
        self._store = store
        self._probe_at = 0.0
        self._has_warned = False
        self.store_id: str | None = None
        """Known once this process has reached its store."""

    def over(self, connection: Connection) -> "Values":
        return self if connection is self._connection else Values(connection, self._store)

    def probe(self) -> str | None:
        """The store's identity, if this process can reach it."""
        if self._store and not self.store_id and time.monotonic() >= self._probe_at:
            try:
                self.store_id = self._store.identify()
            except UnavailableError as error:
                log.warning("%s Large values are asked of the roles meanwhile.", error)
                self._probe_at = time.monotonic() + _PROBE_SECONDS
        return self.store_id

    async def pack(self, account: Account, record: str | bytes, shared: Iterable[Any] = ()) -> bytes:
        """The record as the ledger keeps it. The account's other records may hold the `shared` parts too."""
        text = record.encode() if isinstance(record, str) else record
        if MARK in text:
            raise ValueError("A record is not JSON.")
        for part in shared:
            if len(text) > INLINE_BYTES and len(encoded := to_json(part)) > _SHARED_BYTES:
                before, found, after = text.partition(encoded)
                text = before + await self.refer_to(account, encoded) + after if found else text
        return text if len(text) <= INLINE_BYTES else await self.refer_to(account, text)

    async def pack_work(self, account: Account, work: Call | Load, shared: Iterable[Any] = ()) -> bytes:
        """Large arguments follow the record, on a line of their own.

        A worker then passes them on without parsing or copying them, which would hold up its other calls.
        """
        if isinstance(work, Load) or len(work.arguments) <= INLINE_BYTES:
            return await self.pack(account, work.model_dump_json(), shared)
        record = await self.pack(account, work.model_copy(update={"arguments": ""}).model_dump_json(), shared)
        return record + b"\n" + await self.refer_to(account, work.arguments.encode())

    async def unpack_work(self, packed: bytes) -> tuple[bytes, bytes | memoryview]:
        """The record, and the arguments if they are not in it."""
        record, _, reference = packed.partition(b"\n")
        arguments = (await self.view([reference.strip(MARK).decode()]))[0] if reference else b""
        return (await self.unpack([record]))[0], arguments

    async def unpack(self, records: Sequence[bytes]) -> list[bytes]:
        """The records, with each reference replaced by its value."""
        pieces = [record.split(MARK) for record in records]
        if not (names := list({name.decode(): None for each in pieces for name in each[1::2]})):
            return list(records)
        values = dict(zip(names, await self.unpack(await self.read(names)), strict=True))
        for each in pieces:
            each[1::2] = [values[name.decode()] for name in each[1::2]]
        return [b"".join(each) for each in pieces]

    async def refer_to(self, account: Account, data: bytes) -> bytes:
        """Keep a value, and return a reference to it."""
        digest, store_id = await self._connection.offload(lambda: (sha256(data), self.probe()))
        name, is_repeat = await self._reserve(account, digest, len(data), store_id)
        if store_id and _place_of(name) == _IN_REDIS and not (account.kind or is_repeat or self._has_warned):
            self._has_warned = True
            log.warning("The roles' TOOLCELL_STOREs differ, so large values stay in Redis.")
        if _place_of(name) != _IN_REDIS:
            try:
                await self._connection.offload(partial(self._write_to_store, name, data, is_repeat))
            except UnavailableError as error:
                log.warning("A value of %d bytes is kept in Redis. %s", len(data), error)
                name, is_repeat = await self._reserve(account, digest, len(data), None)
        if _place_of(name) == _IN_REDIS and not (
            is_repeat and await self.send(("HEXISTS", key("value", name), 0))
        ):
            await self._write_to_redis(name, data)
        if not account.kind:
            await self.send(operation("confirm_value", account=account.id, value=name))
        return MARK + name.encode() + MARK

    async def read(self, names: Sequence[str]) -> list[bytes]:
        """The values as they were stored, with any references that they hold."""
        return list(map(bytes, await self.view(names)))

    async def view(self, names: Sequence[str]) -> list[memoryview]:
        """As `read`, without a copy."""
        found: dict[str, bytes | memoryview] = {}
        for name in names:
            if _place_of(name) == _IN_REDIS and (data := await self._read_from_redis(name)):
                with suppress(DamagedValueError):  # It may be moving to the store with its job.
                    found[name] = await self._connection.offload(partial(_checked, name, data))
        others = [name for name in names if name not in found]
        found |= await self._connection.offload(partial(self._read_from_store, others))
        return [memoryview(found.get(name) or await self._read_relayed(name)) for name in names]

    async def relay(self, name: str) -> None:
        """Copy a value into Redis, for a reader that cannot reach the store."""
        try:
            data = bytes(self._read_from_store([name]).get(name, _LOST))
        except DamagedValueError:
            data = _LOST
        except UnavailableError as error:
            log.warning("%s", error)
            data = _UNREADABLE
        await self._write_to_redis(name, data, is_copy=True)

    async def copy_to_store(self, account: Account) -> None:
        """Copy those of the account's values that are in Redis."""
        for name in map(bytes.decode, await self.send(("HVALS", key("values", account.id)))):
            if _place_of(name) == _IN_REDIS:
                self._write_to_store(name, _checked(name, await self._read_from_redis(name)), is_repeat=False)

    async def delete_discarded(self) -> None:
        """Delete from the store the values of jobs and calls that are gone."""
        if not (self._store and (store_id := await self._connection.offload(self.probe))):
            return
        discarded = key("discarded", store_id)
        while names := await self.send(("SRANDMEMBER", discarded, _DELETIONS)):
            await self._connection.offload(self._store.check_present)
            delete = partial(self._store.delete, {name.decode() for name in names})
            if not (deleted := await self._connection.offload(delete)):
                raise UnavailableError(f"Cannot delete values from the file store at {self._store}.")
            await self.send(("SREM", discarded, *deleted))

    async def _reserve(
        self, account: Account, digest: str, size: int, store_id: str | None
    ) -> tuple[str, bool]:
        name, is_repeat = await self.send(
            operation(
                "reserve_value" if account.stack is None else "reserve_submitted_value",
                account=account.id,
                tenant=account.tenant,
                stack=account.stack,
                kind=account.kind,
                digest=digest,
                bytes=size,
                store=store_id,
            )
        )
        return name.decode(), bool(is_repeat)

    def _write_to_store(self, name: str, data: bytes, is_repeat: bool) -> None:
        assert self._store
        if not self._store.is_remote:  # Or the value could land beneath a volume that is not mounted.
            self._store.check_present()
        if not (is_repeat and self._store.has(name)):
            self._store.put(name, data)

    def _read_from_store(self, names: Sequence[str]) -> dict[str, memoryview]:
        """Those of the values that this process's store has. Another store's may have been copied into it."""
        if not (names and (store := self._store) and self.probe()):
            return {}

        def read(name: str) -> memoryview | None:
            try:
                return store.get_checked(name, lambda data: name.endswith(sha256(data)))
            except DamagedObjectError:
                raise DamagedValueError(DAMAGED) from None
            except MissingObjectError:
                store.check_present()
                if _place_of(name) != self.store_id:
                    return None
                raise DamagedValueError(DAMAGED) from None

        with ThreadPoolExecutor(_READS_IN_FLIGHT) as threads:
            values = (threads.map if store.is_remote else map)(read, names)
            return {name: data for name, data in zip(names, values, strict=True) if data}

    async def _write_to_redis(self, name: str, data: bytes, *, is_copy: bool = False) -> None:
        for number, chunk in chunks.split(data, _CHUNK_BYTES):
            await self.send(
                operation("write_chunk", bytes(chunk), value=name, number=number, is_copy=is_copy)
            )

    async def _read_from_redis(self, name: str) -> bytes | None:
        return await chunks.read(self.send, key("value", name))

    async def _read_relayed(self, name: str) -> bytes:
        started = time.monotonic()
        while (waited := time.monotonic() - started) < _RELAY_SECONDS:
            is_there = await self.send(operation("relay_value", value=name))
            if is_there and (data := await self._read_from_redis(name)):
                await self.send(("UNLINK", key("value", name)))
                if data == _LOST:
                    raise DamagedValueError(DAMAGED)
                if data == _UNREADABLE:
                    break
                with suppress(DamagedValueError):  # Another reader may have deleted a part of the copy.
                    return await self._connection.offload(partial(_checked, name, data))
            await self._connection.sleep(min(0.002 + waited / 4, 0.5))
        raise UnavailableError(
            "A large value cannot be read from the file store for now. The roles' logs have the cause. "
            "Nothing is lost: try again when the store is back."
        )


def _place_of(name: str) -> str:
    return name.partition("-")[0]


def _checked(name: str, data: bytes | None) -> bytes:
    if data is None or not name.endswith(sha256(data)):
        raise DamagedValueError(DAMAGED)
    return data
