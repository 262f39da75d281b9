"""A session's Python kernel, as the worker sees it: whose turn it is, and the last save of its variables.

The save is a list of chunks that only a kernel can read. Nothing outside a sandbox unpickles it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.message import Message
from toolcell_proto.sessions import RESTORE_TOOL, SAVE_TOOL, Inventory
from toolcell_proto.wire.frames import Kind
from toolcell_proto.wire.messages import Invocation
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.chunks import CHUNK_BYTES, ChunkWriter, read_chunks
from toolcell_runtime.store.garbage import lasting_locations
from toolcell_runtime.store.manifest import EMPTY, Entry, Manifest
from toolcell_workers import unparsed
from toolcell_workers.sandbox.call_reader import CallReader
from toolcell_workers.sandbox.requests import ServiceTable
from toolcell_workers.secrets import Secrets
from toolcell_workers.session import losses
from toolcell_workers.session.link import Channel, Link

SAVED_NAME = "variables"

_CHORE_SECONDS = 300
_LEAST_SAVE_SECONDS = 0.02
_MAX_CHUNKS = 100_000


class KernelReport(Message):
    """All that the kernel's tools may say."""

    exit_code: int = 0
    variables: tuple[str, ...] | None = None
    """Their names, if these have changed."""
    out_of_memory: bool = False
    restart: bool = False
    """The cell has not run, and needs a new interpreter."""
    unsaved: tuple[str, ...] = ()
    threads: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()

    @classmethod
    def of(cls, result: CallResult | None) -> "KernelReport | None":
        try:
            return cls.model_validate(unparsed.parsed(result.output)) if result and result.ok else None
        except ValidationError:
            return None


class Kernel:
    """`save`, `restore` and `restart` are for whoever has the turn."""

    def __init__(
        self,
        link: Link,
        store: FileStore,
        told: losses.Losses,
        context: bytes,
        memory_bytes: int,
        most_bytes: int,
    ) -> None:
        self.variables: tuple[str, ...] = ()
        self.saved: Manifest | None = None
        """The variables as they last were, if they could be saved."""
        self.committed = EMPTY
        """Those of the save that the ledger has."""
        self.left_out = Inventory()
        """What `saved` lacks."""
        self.is_saved = True
        """No cell has finished since the last save."""
        self.is_too_large = False
        self._link, self._store, self._losses, self._context = link, store, told, context
        self._memory_bytes, self._most_bytes = memory_bytes, most_bytes
        self._save_seconds = _LEAST_SAVE_SECONDS
        self._turn = threading.Lock()
        self._is_wanted = False
        """A cell waits for the turn. Only one can, since cells come in order."""
        self._yielding: Channel | None = None
        """The channel of a save that gives way to any cell."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._claim()
        with self._turn:
            self._is_wanted = False
            yield

    def save_within(self, seconds: float) -> None:
        """For a cell that is about to take its turn. Nothing is done if the last save took longer."""
        if not self.is_saved and self._save_seconds <= seconds:
            timer = threading.Timer(seconds, self._claim)
            timer.start()
            try:
                with self._turn:  # A save may be under way already.
                    if not (self.is_saved or self._is_wanted or self.save(yields=True)):
                        self._save_seconds = 2 * seconds
            finally:
                timer.cancel()
                timer.join()

    def _claim(self) -> None:
        self._is_wanted = True
        self.interrupt_save()

    def interrupt_save(self) -> None:
        if channel := self._yielding:
            channel.cancel()

    def save_if_free(self) -> bool:
        """For when the session is idle. False if a cell has come between."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            return self.save(yields=True)
        finally:
            self._turn.release()

    def save(self, *, yields: bool = False) -> bool:
        if self.is_saved and not self.left_out.processes:  # A thread may change variables at any time.
            return True
        began = time.monotonic()
        with ChunkWriter(self._store, lasting_locations(self.saved or EMPTY, self.committed)) as writer:
            upload = _Upload(writer, self._most_bytes, lambda: yields and self._is_wanted)
            result, ending = self._do(SAVE_TOOL, {"put_chunk": upload.put, "keep_chunk": upload.keep}, yields)
        if upload.failure:
            raise upload.failure
        if ending:
            self.restart(ending)
        elif report := KernelReport.of(result):
            self.variables = losses.tidy(report.variables or ())
            entry = Entry("file", upload.size_bytes, tuple(upload.digests))
            self.saved = Manifest.of({SAVED_NAME: entry}, writer.locations)
            self.left_out = Inventory(
                variables=losses.tidy(report.unsaved), processes=losses.tidy(report.threads)
            )
        elif yields and (
            self._is_wanted or (result and result.error and result.error.kind is ErrorKind.CANCELLED)
        ):
            return False
        else:
            self.saved, self.left_out = None, Inventory(variables=self.variables)
        self.is_saved, self.is_too_large = True, upload.is_too_large
        self._save_seconds = max(time.monotonic() - began, _LEAST_SAVE_SECONDS)
        return True

    def restore(self, saved: Manifest | None, variables: tuple[str, ...]) -> None:
        """Load a save, which has these variables, into a new kernel."""
        self.saved, self.variables, self.left_out, self.is_saved = saved, variables, Inventory(), True
        if not saved:
            return
        digests, failures = saved.entries[SAVED_NAME].digests, []

        def read(index: bytes) -> bytes:
            try:
                return bytes(next(read_chunks(self._store, saved.locations, [digests[int(index)]])))
            except (ValueError, IndexError):
                raise UsageError("The save has no such chunk.") from None
            except ToolcellError as error:
                failures.append(error)
                raise

        report = KernelReport.of(self._do(RESTORE_TOOL, {"read_chunk": read})[0])
        if failures:  # The store is at fault, so the save must not be given up.
            self._link.fail(ConnectionError())
            raise failures[0]
        if not report:
            self._replace_process()
            self.saved = None
        if lost := report.lost if report else variables:
            self.variables, self.is_saved = tuple(name for name in variables if name not in lost), False
            self._losses.add(losses.not_restored(lost))

    def restart(self, reason: str, *, undid_cell: bool = False, is_planned: bool = False) -> None:
        """Start a new kernel, with the saved variables unless a cell has finished since."""
        saved = self.saved if self.is_saved else None
        gone = (
            self.left_out if saved else Inventory(variables=self.variables, processes=self.left_out.processes)
        )
        kept = tuple(name for name in self.variables if name not in gone.variables)
        if gone != Inventory() or not is_planned:
            self._losses.add(
                losses.kernel_restarted(reason, gone, has_others=bool(kept), undid_cell=undid_cell)
            )
        self._replace_process()
        self.restore(saved, kept)

    def _replace_process(self) -> None:
        with self._link.channel() as channel:
            channel.send(Kind.RESTART)

    def _do(self, tool: str, services: ServiceTable, yields: bool = False) -> tuple[CallResult | None, str]:
        """Returns the result, and why the kernel has ended, if it has."""
        with self._link.channel() as channel:
            reader = CallReader(
                _CHORE_SECONDS, self._memory_bytes, Secrets(()), services, lambda *_: None, channel.send
            )
            self._yielding = channel if yields else None
            try:
                result = channel.call(
                    Kind.KERNEL_CHORE, Invocation(_CHORE_SECONDS, tool, self._context, b"{}"), reader
                )
            finally:
                self._yielding = None
        return result, channel.status.kernel_end


class _Upload:
    """Takes the chunks of one save. A kernel can keep only those that its own session has stored."""

    def __init__(self, writer: ChunkWriter, most_bytes: int, must_yield: Callable[[], bool]) -> None:
        self.digests: list[str] = []
        self.size_bytes = 0
        self.is_too_large = False
        self.failure: ToolcellError | None = None
        self._writer, self._most_bytes, self._must_yield = writer, most_bytes, must_yield
        self._lock = threading.Lock()

    def put(self, chunk: bytes) -> bytes:
        if not 0 < len(chunk) <= CHUNK_BYTES:
            raise UsageError(f"A chunk has 1 to {CHUNK_BYTES} bytes.")
        with self._lock:
            self._admit(len(chunk))
            try:
                self.digests += self._writer.add([chunk])[1]
            except ToolcellError as error:
                self.failure = error
                raise
        return b""

    def keep(self, digest: bytes) -> bytes:
        with self._lock:
            if not (location := self._writer.locations.get(name := digest.decode(errors="replace"))):
                return b""
            self._admit(location.size)
            self.digests.append(name)
        return b"1"

    def _admit(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.is_too_large = self.size_bytes > self._most_bytes or len(self.digests) >= _MAX_CHUNKS
        if self.is_too_large or self._must_yield():
            raise UsageError("The save is too large." if self.is_too_large else "A cell is waiting.")
