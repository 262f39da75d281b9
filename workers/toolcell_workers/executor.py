"""Runs a call: borrow a sandbox, copy the workspace in, run the tool, and save what it wrote."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from toolcell_proto.calls import KINDS_FROM_SANDBOX, Call, CallError, CallResult, ErrorKind, Load
from toolcell_proto.errors import ToolcellError, UnavailableError, UsageError
from toolcell_proto.permissions import Permissions
from toolcell_proto.sessions import Inventory
from toolcell_proto.spans import Span
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.layout import SCRATCH, WORKSPACE
from toolcell_proto.wire.messages import CallContext, Invocation, Lifetime
from toolcell_runtime.ledger.membership import Membership
from toolcell_runtime.ledger.script import MissingBundleError
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.objects import DamagedObjectError, MissingObjectError
from toolcell_workers import policy, sizing
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.engine import Engine
from toolcell_workers.engine.options import ContainerSpec
from toolcell_workers.nested import NestedCalls
from toolcell_workers.network import Gate
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.builder import Builder
from toolcell_workers.sandbox.provisioner import Provisioner, SandboxKey
from toolcell_workers.sandbox.requests import NO_SERVICES, ServiceTable
from toolcell_workers.sandbox.sandbox import Execution, Sandbox, SetupError, StaleError
from toolcell_workers.secrets import Secrets
from toolcell_workers.session import Keeper, Order, Sessions, Visit

logger = logging.getLogger(__name__)

TOOLSET_EXPIRED = "toolset_expired"
LASTING_ERRORS = (UsageError, MissingBundleError, MissingObjectError, DamagedObjectError)
_MAX_COLD_STARTS = 4


class Outcome(NamedTuple):
    """How an attempt ended. It holds no secret."""

    result: CallResult
    spans: tuple[Span, ...] = ()
    manifest: str | None = None
    """The digest of the new manifest, if the call changed any files."""
    had_effect: bool = False
    cold_start: bool = False
    inventory: Inventory | None = None
    lost_sandbox: bool = False
    """Its session's sandbox ended during the call, and with it all that the call did there."""
    is_lasting: bool = False
    """It is `unavailable` for a reason that waiting will not change."""
    child_had_effect: bool = False


class Executor:
    def __init__(self, settings: Settings, store: FileStore, engine: Engine, membership: Membership) -> None:
        self._settings = settings
        self._containers = engine.containers
        self._is_closed = False
        self.builder = Builder(settings, store, self._containers)
        self._images = engine.images(self.builder.run)
        self.sandboxes = Provisioner(settings, store, engine, self._images, membership.fetch_bundle)
        idle_bytes = (
            self._containers.engine_memory_bytes // 2
            if settings.pool_memory is None
            else settings.pool_memory
        )
        keeper = Keeper(settings, membership.check_sessions, idle_bytes)
        self.sessions = Sessions(settings, store, self.sandboxes, keeper)

    def run(
        self,
        call: Call,
        attempt: Attempt,
        services: ServiceTable = NO_SERVICES,
        visit: Visit | None = None,
        nested: NestedCalls | None = None,
    ) -> Outcome:
        """`services` are what the tool's code may ask the worker for. `nested` adds its own."""
        tool, services = call.tool, {**services, **nested.services} if nested else services
        try:
            secrets = Secrets(tool.permissions.secrets, self._settings.secret_hosts)
        except UsageError as error:
            return Outcome(CallResult.failure(ErrorKind.DENIED, str(error)))
        allowlist = policy.allowlist_for(call, self._settings)
        has_workspace, total_bytes = bool(tool.permissions.filesystem), attempt.memory.total_bytes
        spec = ContainerSpec(tool.memory_bytes, tool.disk_bytes, has_workspace, allowlist, total_bytes)
        permissions = (call.toolset.mcp or tool).permissions
        if call.toolset.has_kernel:  # Its readers and its writers share one sandbox.
            permissions = permissions.model_copy(update={"filesystem": True})
        lifetime: Lifetime = "session" if visit else "call"
        key = SandboxKey(call.toolset.id, call.tenant, permissions.model_dump_json(), spec, lifetime)

        is_lasting = False
        try:
            if visit:
                order = Order(call, attempt, _invocation(call, attempt, secrets), secrets, services, nested)
                execution = self.sessions.run(visit, key, order)
            else:
                use = partial(self._run, call, attempt, secrets, services)
                execution = self._with_sandbox(key, call, attempt, use)
        except ToolcellError as error:
            code = TOOLSET_EXPIRED if isinstance(error, MissingBundleError) else None
            is_lasting = isinstance(error, LASTING_ERRORS)
            failure = CallError(kind=ErrorKind.UNAVAILABLE, message=str(error), code=code)
            execution = Execution(CallResult(error=failure), cold_start=True)
        finally:
            if nested:
                nested.end()
            attempt.flush_prints()
        result = sizing.explain_total(execution.result, spec)
        if nested and (notices := nested.notices):
            result = result.model_copy(update={"notices": (*result.notices, *notices)})
        if attempt.stopped and not result.ok:
            result = result.model_copy(update={"error": results.cancelled().error})
        spans = secrets.in_diagnostics.redact((*attempt.spans, *execution.tool_spans))
        # What a cell or a command did before it was stopped stays done.
        was_stopped = result.error is not None and result.error.kind not in KINDS_FROM_SANDBOX
        is_half_done = call.toolset.has_kernel and attempt.has_begun and was_stopped
        child_had_effect = nested is not None and nested.had_effect
        return Outcome(
            secrets.redact_result(result),
            spans,
            execution.manifest,
            attempt.had_effect or is_half_done or child_had_effect,
            execution.cold_start,
            execution.inventory,
            lost_sandbox=bool(visit) and not execution.reusable,
            is_lasting=is_lasting,
            child_had_effect=child_had_effect,
        )

    def describe(self, load: Load, attempt: Attempt) -> tuple[ToolSpec, ...]:
        """Import a toolset with no permission at all. Its sandbox stays warm for the tools that need none."""
        seconds = self._settings.load_seconds
        permissions = Permissions(filesystem=load.manifest is not None)

        def list_tools(sandbox: Sandbox) -> Execution:
            if load.manifest:  # What the server writes now is not kept.
                attempt.manifest, tool = load.manifest, ToolSpec(name="load", permissions=permissions)
                sandbox.fill_workspace(Call(**dict(load), tool=tool, arguments=""), attempt)
            execution = sandbox.call(Invocation(seconds), attempt, Secrets(()))
            return execution._replace(reusable=execution.result.ok)

        most_bytes = int(self._settings.ceiling_for(load.tenant).memory)
        spec = sizing.spec_for_load(attempt.memory, most_bytes)._replace(has_workspace=bool(load.manifest))
        key = SandboxKey(load.toolset.id, load.tenant, permissions.model_dump_json(), spec)
        result = self._with_sandbox(key, load, attempt, list_tools).result
        is_out = result.error is not None and result.error.kind is ErrorKind.OUT_OF_MEMORY
        if is_out and spec.memory_bytes < most_bytes and not attempt.memory.is_whole_budget:
            raise sizing.LargeImportError(load, min(2 * spec.memory_bytes, most_bytes))
        tools = results.read_tools(result, load.toolset.name, seconds, spec.memory_bytes)
        return tuple(policy.confine(tool, load.toolset.mcp) for tool in tools) if load.toolset.mcp else tools

    def maintain(self, live_workers: Callable[[], set[str]]) -> None:
        reap = partial(self._containers.reap, live_workers)
        for chore in (reap, self.sandboxes.maintain, self._images.reclaim):
            try:
                chore()
            except (UnavailableError, OSError) as error:
                if not self._is_closed:
                    logger.warning("Housekeeping failed, and will be tried again: %s", error)

    def close(self) -> None:
        self._is_closed = True
        self.sessions.keeper.close()
        self._containers.close()

    def _with_sandbox(
        self, key: SandboxKey, work: Call | Load, attempt: Attempt, use: Callable[[Sandbox], Execution]
    ) -> Execution:
        """Lend `use` a sandbox, and another if that one turns out to have ended before the call began."""
        workspace_id = work.workspace_id if isinstance(work, Call) else None
        cold_starts = 0  # Warm ones are not counted: when Docker restarts, every idle one is stale.
        while cold_starts < _MAX_COLD_STARTS:
            if attempt.stopped:
                return Execution(results.cancelled(), cold_start=cold_starts > 0)
            if not (sandbox := self.sandboxes.take_warm(key, workspace_id)):
                cold_starts += 1
                try:
                    sandbox = self.sandboxes.start_cold(key, work.toolset, attempt)
                except SetupError as error:
                    return Execution(error.result, cold_start=True)
            reusable = False
            try:
                attempt.on_stop(sandbox.interrupt)
                sandbox.check_usable()
                execution = use(sandbox)
                reusable = execution.reusable
                return execution._replace(cold_start=cold_starts > 0)
            except StaleError:
                continue
            finally:
                attempt.on_stop(None)
                single_use = isinstance(work, Call) and work.toolset.isolation == "container"
                self.sandboxes.give_back(key, sandbox, reusable and not attempt.stopped, single_use)
        raise UnavailableError("Each sandbox ended before the call could begin.")

    def _run(
        self, call: Call, attempt: Attempt, secrets: Secrets, services: ServiceTable, sandbox: Sandbox
    ) -> Execution:
        try:
            sandbox.fill_workspace(call, attempt)
        except UsageError as error:
            return Execution(CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, str(error)), reusable=False)
        # As late as possible, so that a failure before this point is never taken for an unknown outcome.
        if call.tool.permissions.destructive and not attempt.begin_effect():
            return Execution(results.cancelled(), reusable=False)

        allowlist = sandbox.spec.allowlist
        gate = (
            Gate(allowlist, attempt, self._settings, sandbox.send_network, secrets.bound)
            if allowlist
            else None
        )
        execution = sandbox.call(_invocation(call, attempt, secrets), attempt, secrets, gate, services)
        if execution.result.ok and call.tool.permissions.filesystem is True:
            return sandbox.save_workspace(call, attempt, secrets, execution)
        return execution


def _invocation(call: Call, attempt: Attempt, secrets: Secrets) -> Invocation:
    context = CallContext(
        job_id=call.job_id,
        call_id=call.id,
        attempt=attempt.number,
        idempotency_key=call.idempotency_key or call.id,
        workspace=WORKSPACE if call.tool.permissions.filesystem else SCRATCH,
        secrets=secrets.for_tool,
        context=call.context,
    )
    name = call.tool.original_name or call.tool.name
    arguments = attempt.large_arguments or call.arguments.encode()
    return Invocation(call.tool.timeout_seconds, name, to_json(context), arguments)
