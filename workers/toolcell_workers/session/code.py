"""A session of the code tools: runs its calls, commits its workspace after each, and saves and wakes it."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial

from toolcell_proto.calls import Call, CallResult, ErrorKind, both_ends
from toolcell_proto.errors import ToolcellError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.sessions import CELL_TOOL, CHECKPOINT_TOOL, NOT_COMMITTED, SILENT_TOOLS, Inventory
from toolcell_proto.spans import Attributes, SpanName
from toolcell_proto.wire.frames import Kind
from toolcell_proto.wire.layout import SCRATCH, WORKSPACE
from toolcell_proto.wire.messages import Status
from toolcell_runtime.ledger.hosting import Hosting, SessionGoneError
from toolcell_runtime.ledger.replies import SavedSession
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.manifest import EMPTY, Manifest
from toolcell_runtime.store.paths import as_text
from toolcell_workers.attempt import Attempt, SpanTimer
from toolcell_workers.network import Gate
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.sandbox import Execution, Sandbox
from toolcell_workers.session import losses
from toolcell_workers.session.base import Occasion, Order, Session
from toolcell_workers.session.kernel import Kernel, KernelReport
from toolcell_workers.session.precaution import Precaution
from toolcell_workers.session.saves import Save, size_of
from toolcell_workers.workspace import LiveMirror, SessionWorkspace
from toolcell_workers.workspace.report import list_changes

logger = logging.getLogger(__name__)

_RESAVE_SECONDS = 30  # While something runs in the background, and may change what was saved.
_MAX_RESTARTS = 3
_STORE_FAILED = f"{NOT_COMMITTED}, because the file store failed. It will be tried again."
_UNCOMMITTED = f"the latest changes to {WORKSPACE}"
_TOO_LATE = "The changes to /workspace were not saved, because the session ended during this call."
_NEW_PACKAGES = "a package that it had imported was replaced"


def _explain_stop(kind: ErrorKind, call: Call) -> str:
    tool = call.tool
    if kind is ErrorKind.TIMEOUT:
        cause = f"It did not finish in {tool.timeout_seconds:g} s"
        advice = "Start longer work as a background process."
        if call.is_parent:
            advice += " That cannot call tools, so spread calls over threads or over several cells."
    else:
        cause = f"It needed more than the session's {tool.memory_bytes / MB:g} MB of memory"
        advice = "Work on less at a time, or delete variables that you no longer need."
    return f"{cause}, and was stopped. The session goes on. {advice}"


class _Caller:
    """Stands for a call towards the gate, so that a connection appears in the trace of the latest."""

    stopped = False

    def __init__(self, attempt: Attempt, hosting: Hosting, lease_seconds: float) -> None:
        self.attempt = attempt
        self._hosting = hosting
        self._trusted_seconds = lease_seconds / 2  # A session moves only once its worker's lease has run out.
        self._ask_at, self._is_here = time.monotonic() + self._trusted_seconds, True

    def is_still_here(self) -> bool:
        """Whether the session is still this worker's. It blocks while Redis is away."""
        if time.monotonic() >= self._ask_at:
            try:
                with self.attempt.pause_clock():
                    self._hosting.read()
                self._is_here = True
            except (SessionGoneError, ToolcellError) as error:
                logger.warning("A session's network is closed. %s", str(error) or "It has moved or ended.")
                self._is_here = False
            self._ask_at = time.monotonic() + self._trusted_seconds
        return self._is_here

    def span(self, name: str, attributes: Attributes | None = None) -> SpanTimer:
        return self.attempt.span(name, attributes)

    def begin_effect(self) -> bool:
        return True  # No call in a session is rerun, so the ledger need not be told.


class CodeSession(Session):
    def __init__(
        self, sandbox: Sandbox, settings: Settings, store: FileStore, hosting: Hosting, first: Order
    ) -> None:
        super().__init__(sandbox)
        self._store, self._hosting = store, hosting
        self._most_bytes = int(settings.ceiling_for(first.call.tenant).session_size)
        self._caller = _Caller(first.attempt, hosting, settings.lease_seconds)
        if allowlist := sandbox.spec.allowlist:
            self._gate = Gate(
                allowlist,
                self._caller,
                settings,
                sandbox.send_network,
                first.secrets.bound,
                self._caller.is_still_here,
            )
        self._files, self._scratch = (
            LiveMirror(
                store,
                partial(sandbox.stream.send, kind),
                partial(self.link.receive_files, kind),
                first.call.tool,
            )
            for kind in (Kind.WORKSPACE, Kind.SCRATCH)
        )
        self._workspace = SessionWorkspace(self._files, store, hosting)
        self._kernel = Kernel(
            self.link,
            store,
            self.losses,
            first.invocation.context,
            sandbox.spec.memory_bytes,
            self._most_bytes,
        )
        self._precaution = Precaution()
        self._saving = threading.Lock()
        self._saved_changes = 0
        self._halted_processes: tuple[str, ...] | None = None
        self._saved_at = time.monotonic()
        self._left_out = self._recorded = Inventory()
        self._warning = ""
        self._is_too_large = False

    @property
    def is_saved(self) -> bool:
        return self.changes == self._saved_changes

    @property
    def is_whole_when_saved(self) -> bool:
        return self._left_out == Inventory() and not self._workspace.is_behind

    def is_due_to_save(self, *, is_leaving: bool) -> bool:
        is_at_work = bool(self._left_out.processes) or self._workspace.is_behind
        return not self.is_saved or (
            is_at_work and (is_leaving or time.monotonic() > self._saved_at + _RESAVE_SECONDS)
        )

    def wake(self, saved: SavedSession, order: Order) -> None:
        """Raises UsageError if its files do not fit."""
        self._recorded = saved.inventory
        with order.attempt.span(SpanName.SESSION_WAKE):
            self._workspace.pull(order.attempt.manifest)
            if not saved.is_current:
                self.losses.add(losses.never_saved(saved.inventory, saved.has_expired))
            elif saved.manifest:
                save = Save.load(self._store, saved.manifest)
                self._workspace.restore_links(save.links)
                self._scratch.committed, self._kernel.committed = save.scratch, save.variables or EMPTY
                self._scratch.collect()
                self._scratch.apply(save.scratch)
                self.losses.add(saved.unsaved)
                absent = saved.unsaved.variables if saved.unsaved else ()
                self._kernel.restore(
                    save.variables, tuple(v for v in saved.inventory.variables if v not in absent)
                )
            if saved.is_current and saved.was_interrupted:
                self.losses.add(losses.CALL_UNDONE)
        self.changes += bool(self.losses.peek())

    def run(self, order: Order) -> Execution:
        name = order.call.tool.name
        self._caller.attempt = order.attempt
        self._workspace.pull(order.attempt.manifest)
        if name == CHECKPOINT_TOOL:
            return Execution(self._checkpoint())
        before = self._workspace.entries
        execution, status = self._run_cell(order) if name == CELL_TOOL else self._invoke(Kind.CALL, order)
        if not execution:
            return Execution(results.crashed("Python ended each time that it was started"))
        if not execution.reusable:
            return execution

        update: dict[str, object] = {}
        notices: tuple[str, ...] = ()
        has_shared_files = order.nested and order.nested.has_shared_files
        if status.workspace_changed or self._workspace.is_behind or has_shared_files:
            with order.attempt.span(SpanName.WORKSPACE_SYNC):
                try:
                    update["files"], notices, _ = self._workspace.commit()
                # The call has run, so its result must not be replaced.
                except SessionGoneError:
                    notices = (_TOO_LATE,)
                except UnavailableError as error:
                    logger.warning("%s", error)
                    notices = (_STORE_FAILED,)
        if has_shared_files:
            update["files"] = list_changes(before, self._workspace.entries)
        if name not in SILENT_TOOLS:
            warning, self._warning = self._warning, ""
            notices += (*(self._gate.take_notes() if self._gate else ()), *([warning] if warning else ()))
            if lost := self.losses.take():
                update["lost"] = lost
        if (stop := execution.result.error) and stop.kind in (ErrorKind.TIMEOUT, ErrorKind.OUT_OF_MEMORY):
            update["error"] = stop.model_copy(update={"message": _explain_stop(stop.kind, order.call)})
        if notices:
            update["notices"] = (*execution.result.notices, *notices)
        inventory, recorded = self._inventory(), self._recorded
        self._recorded = inventory
        result = execution.result.model_copy(update=update) if update else execution.result
        return execution._replace(result=result, inventory=None if inventory == recorded else inventory)

    def save(self, occasion: Occasion) -> None:
        with self._saving:
            if occasion == "closed":
                self._commit_if_changed(self.link.ask_status(halt=True))
                return
            changes, calls = self.changes, self._hosting.read().calls
            if occasion == "fork":
                with self._kernel.turn():
                    self._kernel.save()
            elif self._halted_processes is None and not self._kernel.save_if_free():
                return
            variables, left_out = self._kernel.saved, self._kernel.left_out
            status = self.status = self.link.ask_status()
            processes = self._halted_processes or losses.tidy((*status.processes, *left_out.processes))
            if occasion == "job_ended":
                status, self._halted_processes = self.link.ask_status(halt=True), processes
            # What a living process writes through a memory map raises no event, so every file must be read.
            thorough = bool(status.processes) and occasion != "idle"
            self._commit_if_changed(status, thorough)
            digest, has_scratch = self._store_with_scratch(variables, thorough)
            self._left_out = Inventory(
                variables=left_out.variables, processes=processes, files=self._files_left_out(has_scratch)
            )
            self._warn_if(self._kernel.is_too_large or not has_scratch)
            unsaved = losses.join(self.losses.peek(), losses.left_behind(self._left_out))
            self._hosting.save(digest, calls, self._inventory(), unsaved)
            self._scratch.committed = self._scratch.manifest if has_scratch else EMPTY
            self._kernel.committed = variables or EMPTY
            self._saved_changes, self._saved_at = changes, time.monotonic()

    def abandon_save(self) -> None:
        self._kernel.interrupt_save()

    def _commit_if_changed(self, status: Status, thorough: bool = False) -> None:
        if thorough or status.workspace_changed or self._workspace.is_behind:
            self._workspace.commit(thorough=thorough)

    def _store_with_scratch(self, variables: Manifest | None, thorough: bool) -> tuple[str, bool]:
        """Returns the save's digest, and whether /tmp could be included."""
        save = Save(variables, EMPTY, dict(self._workspace.private_links))
        with suppress(UsageError):
            self._scratch.collect(thorough=thorough)
            if size_of(self._scratch.manifest) + size_of(variables) <= self._most_bytes:
                return save._replace(scratch=self._scratch.manifest).store(self._store), True
        return save.store(self._store), False

    def _files_left_out(self, has_scratch: bool) -> tuple[str, ...]:
        files = [f"{WORKSPACE}/{path}" for path in self._files.dropped]
        in_scratch = self._scratch.dropped | self._scratch.unread
        files += [f"{SCRATCH}/{path}" for path in in_scratch] if has_scratch else [SCRATCH]
        files += [_UNCOMMITTED] if self._workspace.is_behind else []
        return losses.tidy(map(as_text, sorted(files)))

    def _warn_if(self, is_too_large: bool) -> None:
        if is_too_large and not self._is_too_large:
            self._warning = (
                "The session's variables and /tmp are too large to be saved whole: the limit is "
                f"{self._most_bytes / MB:,.0f} MB in 100,000 files. Delete what you no longer need, "
                "or some will be lost when the session has been idle for long, or moves."
            )
        self._is_too_large = is_too_large

    def _checkpoint(self) -> CallResult:
        self.save("fork")
        if self._is_too_large:
            message = f"Only {self._most_bytes / MB:,.0f} MB of a session can be saved. Delete some of it."
            return CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, message)
        return CallResult()

    def _run_cell(self, order: Order) -> tuple[Execution | None, Status]:
        began = time.monotonic()
        with suppress(UnavailableError):  # The cell does not need the store.
            self._kernel.save_within(self._precaution.seconds_to_spare(is_for_model=bool(order.call.job_id)))
        self._precaution.note_wait(time.monotonic() - began)
        began = time.monotonic()
        if order.nested:
            order.nested.workspace = self._workspace
        try:
            return self._run_in_kernel(order)
        finally:
            # A child that is still writing would keep the cell's files from being committed.
            if order.nested:
                order.nested.end()
            self._precaution.note_cell(time.monotonic() - began)

    def _run_in_kernel(self, order: Order) -> tuple[Execution | None, Status]:
        kernel = self._kernel
        with kernel.turn():
            for _ in range(_MAX_RESTARTS):
                execution, status = self._invoke(Kind.KERNEL_CALL, order)
                if not execution:
                    kernel.restart(status.kernel_end)
                    continue
                report = KernelReport.of(execution.result)
                if report and report.restart:
                    kernel.save()
                    kernel.restart(_NEW_PACKAGES, is_planned=True)
                    continue
                if status.kernel_end:
                    kernel.restart(status.kernel_end, undid_cell=True)
                else:
                    kernel.is_saved = False
                if report and report.variables is not None:
                    kernel.variables = losses.tidy(report.variables)
                return execution._replace(result=self._cell_result(execution.result, report)), status
        return None, status

    def _cell_result(self, result: CallResult, report: KernelReport | None) -> CallResult:
        if not report:
            return result
        if report.out_of_memory:
            return result.model_copy(
                update={"output": None, "error": results.out_of_memory(self.sandbox.spec.memory_bytes).error}
            )
        output = {
            "exit_code": report.exit_code,
            "stdout": both_ends(result.stdout),
            "stderr": both_ends(result.stderr),
        }
        images = {"images": [f"[image {n}: {image.media_type}]" for n, image in enumerate(result.images, 1)]}
        return result.model_copy(update={"output": output | images if result.images else output})

    def _inventory(self) -> Inventory:
        files = [f"{WORKSPACE}/{as_text(path)}" for path in self._workspace.private_links]
        return Inventory(
            variables=self._kernel.variables,
            processes=losses.tidy(self.status.processes),
            files=losses.tidy([_UNCOMMITTED, *files] if self._workspace.is_behind else files),
        )
