"""A job's events and messages: reading them a page at a time, and archiving those of a finished job."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from toolcell_proto.events import Event, event_adapter
from toolcell_runtime.ledger.replies import MessagePage, StreamEntry, parse
from toolcell_runtime.ledger.script import key, operation
from toolcell_runtime.ledger.values import MARK, Account, Values

PAGE = 128  # As in history.lua.

_SEPARATOR = b"\x1e"  # Between the events in an archive. JSON never holds it.
_SUMMARY, _PROGRESS = b"\x1d", b"\x1c"  # What such items among the messages begin with, as in history.lua.
_SHARED_FIELDS = ("prompt", "text", "arguments")  # Each is in several of a job's records.
_KEPT_BYTES = 1024  # A part of an archived job that is smaller than this stays in Redis.


class Context(NamedTuple):
    """What a step needs of a conversation."""

    summary: bytes | None = None
    messages: Sequence[bytes] = ()
    """Those since the summary: JSON objects, of which an item may hold several with commas between them."""
    progress: bytes | None = None
    """How far this step has come with a new summary."""


class Histories:
    def __init__(self, values: Values) -> None:
        self._send = values.send
        self._values = values

    async def read_messages(self, job_id: str, first: MessagePage | None = None) -> list[bytes]:
        """The job's whole conversation. Each item is one JSON object, or several with commas between them."""
        return await self._values.unpack(_only_messages(await self._read_items(job_id, first)))

    async def read_context(self, job_id: str, first: MessagePage | None) -> Context:
        """`first` is what history.lua's `read_context` gave."""
        items = await self._values.unpack(await self._read_items(job_id, first, ends_at_summary=True))
        marked = {item[:1]: item[1:] for item in items if item.startswith((_SUMMARY, _PROGRESS))}
        return Context(marked.get(_SUMMARY), _only_messages(items), marked.get(_PROGRESS))

    async def read_events(
        self, stream: str, start: str = "-", first: Sequence[StreamEntry] | None = None
    ) -> list[Event]:
        """The events from the id `start` on. `first` is their first page, if that has been read."""
        entries = await self._read_entries(stream, start, first)
        milliseconds, number = (0, 0) if start == "-" else _position(start.encode())
        return await self.parse_events(entries, f"{milliseconds}-{number - 1}")

    async def parse_events(self, entries: Sequence[StreamEntry], after: str) -> list[Event]:
        """The events that the entries hold, with those after `after` that an archive holds in their place."""
        found = await self._unarchive(entries, after)
        texts = await self._values.unpack([text for _, text in found])
        return [
            event_adapter().validate_json(text).model_copy(update={"id": id.decode()})
            for (id, _), text in zip(found, texts, strict=True)
        ]

    async def _unarchive(self, entries: Sequence[StreamEntry], after: str) -> list[tuple[bytes, bytes]]:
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
        return found

    async def pack_event(self, job: Account, event: Event) -> bytes:
        result = getattr(event, "result", None)
        shared = [getattr(holder, field, None) for holder in (event, result) for field in _SHARED_FIELDS]
        return await self._values.pack(job, event.model_dump_json(exclude={"id"}), shared)

    async def store_archive(self, job: Account) -> dict[str, Any]:
        """Store a finished job's records, and return what history.lua's `archive` puts in their place."""

        async def shrink(text: bytes) -> bytes:
            return text if len(text) <= _KEPT_BYTES else await self._values.refer_to(job, text)

        entries = await self._read_entries(key("job", job.id, "events"))
        *earlier, (last_id, last_event) = await self._unarchive(entries, "0-0")  # A retried job may have one.
        messages: list[bytes] = []
        while page := await self._send(
            ("LRANGE", key("job", job.id, "messages"), len(messages), len(messages) + PAGE - 1)
        ):
            messages += page
        spec = await self._send(("HGET", key("job", job.id), "spec"))
        kept = {"last_event": await shrink(last_event), "spec": await shrink(spec)}
        items = [mark + await shrink(text) for mark, text in _around_last_summary(messages) if text]
        held = [spec, *messages, *(fields[1] for _, fields in entries)]
        events = _SEPARATOR.join(id + b" " + text for id, text in earlier)
        reference = await self._values.refer_to(job, events)
        await self._values.copy_to_store(job)
        return kept | {
            "messages": items,
            "store": self._values.store_id,
            "last_id": last_id,
            "events": reference,
            "freed_bytes": sum(map(len, held)) - sum(map(len, [*kept.values(), *items])),
        }

    async def _read_items(
        self, job_id: str, first: MessagePage | None, ends_at_summary: bool = False
    ) -> list[bytes]:
        page = first or MessagePage([], job_id, 0)
        items = list(page.messages)
        while page.next_job:
            reply = await self._send(
                operation("read_messages", job=page.next_job, skip=page.skip, ends_at_summary=ends_at_summary)
            )
            if reply is None:
                progress = [item for item in items if item.startswith(_PROGRESS)]
                return await self._read_items(job_id, MessagePage(progress, job_id, 0), ends_at_summary)
            page = parse(MessagePage, reply)
            items += page.messages
        return items[::-1]

    async def _read_entries(
        self, stream: str, start: str = "-", first: Sequence[StreamEntry] | None = None
    ) -> list[StreamEntry]:
        page = await self._send(("XRANGE", stream, start, "+", "COUNT", PAGE)) if first is None else first
        entries = list(page)
        while len(page) == PAGE:
            page = await self._send(("XRANGE", stream, b"(" + page[-1][0], "+", "COUNT", PAGE))
            entries += page
        return entries


def _only_messages(items: Sequence[bytes]) -> list[bytes]:
    return [item for item in items if not item.startswith((_SUMMARY, _PROGRESS))]


def _around_last_summary(items: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    """A job's items with their marks: those before its last summary joined, the summary, and those after."""
    last = max((index for index, item in enumerate(items) if item.startswith(_SUMMARY)), default=None)
    if last is None:
        return [(b"", b",".join(items))]
    before, after = b",".join(_only_messages(items[:last])), b",".join(items[last + 1 :])
    return [(b"", before), (_SUMMARY, items[last][1:]), (b"", after)]


def _position(event_id: bytes) -> tuple[int, int]:
    milliseconds, _, number = event_id.partition(b"-")
    return int(milliseconds), int(number)
