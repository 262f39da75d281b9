"""A job's events and messages: reading them a page at a time, and archiving those of a finished job."""

from collections.abc import Sequence
from typing import Any

from toolcell_proto.events import Event, event_adapter
from toolcell_runtime.ledger.replies import MessagePage, StreamEntry, parse
from toolcell_runtime.ledger.script import key, operation
from toolcell_runtime.ledger.values import MARK, Account, Values

PAGE = 128  # As in history.lua.

_SEPARATOR = b"\x1e"  # Between the events in an archive. JSON never holds it.
_SHARED_FIELDS = ("prompt", "text", "arguments")  # Each is in several of a job's records.
_KEPT_BYTES = 1024  # A part of an archived job that is smaller than this stays in Redis.


class Histories:
    def __init__(self, values: Values) -> None:
        self._send = values.send
        self._values = values

    async def read_messages(self, job_id: str, first: MessagePage | None = None) -> list[bytes]:
        """The job's whole conversation. Each item is one JSON object, or several with commas between them."""
        page = first or MessagePage([], job_id, 0)
        messages = list(page.messages)
        while page.next_job:
            reply = await self._send(operation("read_messages", job=page.next_job, skip=page.skip))
            if reply is None:
                return await self.read_messages(job_id)
            page = parse(MessagePage, reply)
            messages += page.messages
        return await self._values.unpack(messages[::-1])

    async def read_events(
        self, stream: str, start: str = "-", first: Sequence[StreamEntry] | None = None
    ) -> list[Event]:
        """The events from the id `start` on. `first` is their first page, if that has been read."""
        entries = await self._read_entries(stream, start, first)
        milliseconds, number = (0, 0) if start == "-" else _position(start.encode())
        return await self.parse_events(entries, f"{milliseconds}-{number - 1}")

    async def parse_events(self, entries: Sequence[StreamEntry], after: str) -> list[Event]:
        """The events that the entries hold, with those after `after` that an archive holds in their place."""
        found: list[tuple[bytes, bytes]] = []
        for id, (_, text, *archive) in entries:
            if archive:
                [data] = await self._values.read([archive[1].strip(MARK).decode()])
                last = _position(found[-1][0] if found else after.encode())
                lines = (line.partition(b" ") for line in data.split(_SEPARATOR))
                found += [
                    (earlier_id, event) for earlier_id, _, event in lines if _position(earlier_id) > last
                ]
            found.append((id, text))
        texts = await self._values.unpack([text for _, text in found])
        return [
            event_adapter().validate_json(text).model_copy(update={"id": id.decode()})
            for (id, _), text in zip(found, texts, strict=True)
        ]

    async def pack_event(self, job: Account, event: Event) -> bytes:
        result = getattr(event, "result", None)
        shared = [getattr(holder, field, None) for holder in (event, result) for field in _SHARED_FIELDS]
        return await self._values.pack(job, event.model_dump_json(exclude={"id"}), shared)

    async def store_archive(self, job: Account) -> dict[str, Any]:
        """Store a finished job's records, and return what history.lua's `archive` puts in their place."""

        async def shrink(text: bytes) -> bytes:
            return text if len(text) <= _KEPT_BYTES else await self._values.refer_to(job, text)

        *entries, (last_id, (_, last_event)) = await self._read_entries(key("job", job.id, "events"))
        messages: list[bytes] = []
        while page := await self._send(
            ("LRANGE", key("job", job.id, "messages"), len(messages), len(messages) + PAGE - 1)
        ):
            messages += page
        spec = await self._send(("HGET", key("job", job.id), "spec"))
        kept = {
            "last_event": await shrink(last_event),
            "messages": await shrink(b",".join(messages)),
            "spec": await shrink(spec),
        }
        held = [last_event, spec, *messages, *(text for _, (_, text) in entries)]
        events = _SEPARATOR.join(id + b" " + text for id, (_, text) in entries)
        reference = await self._values.refer_to(job, events)
        await self._values.copy_to_store(job)
        return kept | {
            "store": self._values.store_id,
            "last_id": last_id,
            "events": reference,
            "freed_bytes": sum(map(len, held)) - sum(map(len, kept.values())),
        }

    async def _read_entries(
        self, stream: str, start: str = "-", first: Sequence[StreamEntry] | None = None
    ) -> list[StreamEntry]:
        page = await self._send(("XRANGE", stream, start, "+", "COUNT", PAGE)) if first is None else first
        entries = list(page)
        while len(page) == PAGE:
            page = await self._send(("XRANGE", stream, b"(" + page[-1][0], "+", "COUNT", PAGE))
            entries += page
        return entries


def _position(event_id: bytes) -> tuple[int, int]:
    milliseconds, _, number = event_id.partition(b"-")
    return int(milliseconds), int(number)
