"""The client: where toolsets are loaded, sessions are opened and jobs are submitted."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from toolcell.client.answering import stop_serving
from toolcell.client.caller_tools import Callbacks
from toolcell.client.checks import Prompt, check_id, check_label
from toolcell.client.exports import export_jobs
from toolcell.client.group import AsyncGroup, newest_groups
from toolcell.client.job import AsyncJob, OnApproval
from toolcell.client.loading import load_bundle, load_code_tools, load_path
from toolcell.client.opening import opening
from toolcell.client.servers import AsyncServers, load_servers
from toolcell.client.services import Archive, OnWaiting, Services, connect
from toolcell.client.session import AsyncSession
from toolcell.client.submitting import JobRequest, submit_job
from toolcell.client.toolset import AsyncToolset, HasId
from toolcell.client.workspace import (
    AsyncWorkspace,
    FilesOrWorkspace,
    add_files,
    create_workspace,
)
from toolcell.coding import CodeTools, code_tools
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES, TIMEOUT_SECONDS
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import parse_grants
from toolcell_proto.jobs import AgentSpec, JobResult, JobStatus
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import APPROVAL_SECONDS, Isolation, Origin, ToolsetSource
from toolcell_runtime.bundles import Options
from toolcell_runtime.ledger.changes import Change, follow_changes
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import AsyncConnection
from toolcell_runtime.ledger.groups import GroupSummary
from toolcell_runtime.ledger.idempotency import origin_of
from toolcell_runtime.ledger.status import StackStatus
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import Files

if TYPE_CHECKING:
    from toolcell.interop.mcp_command import Command
    from toolcell.interop.mcp_plan import ServerGrants

_PAGE = 500


class Submittable(Protocol):
    """What `submit` needs of an `Agent`, which is built on top of the client."""

    output_type: Any
    on_approval: OnApproval | None

    @property
    def callbacks(self) -> Callbacks: ...

    async def resolve(self, client: "AsyncClient") -> tuple[AgentSpec, list[Archive]]: ...


class AsyncClient:
    """Uses the Redis at `TOOLCELL_REDIS_URL` and the roles attached to it, or else the embedded stack.

    `on_waiting` hears why a load, a call or a job is not moving: twice a second, for a few at a time.
    """

    def __init__(
        self,
        *,
        tenant: str | None = None,
        settings: Settings | None = None,
        on_waiting: OnWaiting | None = None,
    ) -> None:
        self.services = connect(AsyncConnection, tenant, settings, on_waiting)

    @classmethod
    def over(cls, services: Services) -> Self:
        client = cls.__new__(cls)
        client.services = services
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the sessions that this client made, and disconnect.

        The embedded stack's roles end; its unfinished jobs are kept for the next client.
        """
        try:
            await stop_serving(self._ledger.connection)
            await self.services.tidy_up()
            await self.services.sessions.close(self._ledger.connection)
        finally:
            await self._ledger.connection.close()
            await self.services.offload(self.services.stack.close)

    def for_tenant(self, tenant: str) -> Self:
        """A view for another tenant on the same connections. Close only the original."""
        return self.over(self.services.with_ledger(self._ledger.connection, tenant))

    async def load(
        self,
        path: str | os.PathLike[str] | CodeTools,
        *,
        allow: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        image: str | None = None,
        isolation: Isolation = "process",
        preload: bool = False,
    ) -> AsyncToolset:
        """Load `code_tools()`, or the tools in a file or a folder. They are imported only in a sandbox.

        `env` is configuration that is not secret. It is there from the first import on.
        """
        options = Options(image=image, isolation=isolation, preload=preload, env=env)
        if isinstance(path, CodeTools):
            return await load_code_tools(self.services, path, parse_grants(allow), options)
        return await load_path(self.services, path, allow, options)

    async def load_mcp(
        self,
        command: "Command",
        *,
        dependencies: Iterable[str] = (),
        image: str | None = None,
        permissions: Permissions | None = None,
        allow: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        isolation: Isolation = "process",
        timeout: float = 60,
        memory: int | str = "512MB",
    ) -> AsyncToolset:
        """Load the tools of a stdio MCP server, which runs in a sandbox.

        The packages of a `uvx` or `npx` command are installed ahead, and a local script is bundled.
        Without `permissions`, the server gets what `allow` grants.
        """
        from toolcell.interop.mcp_source import ServerOptions, launch_of, pack_server, permissions_of

        if isinstance(command, str):  # Splitting a huge one into words would take minutes.
            check_fields("server", [("command", command)])
        grants = parse_grants(allow)
        permissions = permissions or permissions_of(grants)
        options = ServerOptions(dependencies, image, isolation, permissions, timeout, memory, env)
        source, archive = await self.services.offload(pack_server, launch_of(command, image), options)
        return await self.load_bundle(
            source, archive, allow=grants, origin=origin_of(source.mcp) if source.mcp else None
        )

    async def load_mcp_config(
        self,
        path: str | os.PathLike[str],
        *,
        allow: "ServerGrants" = (),
        only: Iterable[str] | None = None,
        share: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        dependencies: Iterable[str] = (),
        image: str | None = None,
        isolation: Isolation = "process",
        timeout: float = 60,
        memory: int | str = "512MB",
    ) -> AsyncServers:
        """Load the servers of an `mcpServers` file, or `only` those named, each in a sandbox of its own.

        `allow` maps a server's name to its grants. A server gets a copy of the files and folders that its
        entry names, which must be in the file's own folder or in one that you `share`. `env` fills each
        `${NAME}`. The other options are those of `load_mcp`.
        """
        from toolcell.interop.mcp_config import ConfigFile
        from toolcell.interop.mcp_plan import plan_servers
        from toolcell.interop.mcp_source import ServerOptions

        file = await self.services.offload(ConfigFile, path, only)
        options = ServerOptions(dependencies, image, isolation, Permissions(), timeout, memory, env)
        plans = await self.services.offload(plan_servers, file, allow, share, options)
        return await load_servers(self.services, file.path, plans)

    async def load_bundle(
        self,
        source: ToolsetSource,
        archive: bytes,
        *,
        allow: Iterable[str] = (),
        origin: Origin | None = None,
    ) -> AsyncToolset:
        """Load what `toolcell_runtime.bundles` has packed."""
        return await load_bundle(self.services, source, archive, allow, origin)

    async def toolset(self, id: str) -> AsyncToolset:
        """A toolset that any of this tenant's clients has loaded."""
        spec = await self._ledger.find_toolset(check_id("toolset", id))
        if spec is None:
            raise NotFoundError(f"There is no toolset {id}. It may have expired; load it again.")
        return AsyncToolset(self.services, spec)

    async def workspace(
        self, files: Files = (), *, id: str | None = None, key: str | None = None
    ) -> AsyncWorkspace:
        """A new workspace for direct calls, holding `files`. With an `id`, adds them to one that exists.

        The same `key` with the same files gives the first workspace again, to repeat a keyed call in.
        """
        if id is None:
            id = await create_workspace(self.services, files, key)
        else:
            await add_files(self.services, check_id("workspace", id), files)
        return AsyncWorkspace(self.services, id)

    @opening
    async def session(
        self,
        packages: Iterable[str] = (),
        *,
        files: FilesOrWorkspace = (),
        allow: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        calls: Iterable[Any] = (),
        approval_timeout: float = APPROVAL_SECONDS,
        image: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        memory: int | str = MEMORY_BYTES,
        disk: int | str = DISK_BYTES,
        keep: bool = False,
        id: str | None = None,
    ) -> AsyncSession:
        """A new session, whose workspace holds `files`. The other options are those of `code_tools`.

        It ends with this client, unless `keep` is set. With an `id` alone, finds a session that is open.
        """
        tools = code_tools(
            packages,
            allow=allow,
            env=env,
            calls=calls,
            approval_timeout=approval_timeout,
            image=image,
            timeout=timeout,
            memory=memory,
            disk=disk,
        )
        if id is not None:
            if files or tools != code_tools():
                raise UsageError(
                    "A session's options are set when it is made. To find one, give only its id."
                )
            spec = await self._ledger.find_session(check_id("session", id))
            if not spec.source.has_kernel:
                raise NotFoundError(f"There is no session {id} of the code tools.")
            return AsyncSession(AsyncToolset(self.services, spec))
        toolset = await self.load(tools.as_session())
        session = AsyncSession(toolset.in_session(await create_workspace(self.services, files, None)))
        await self._ledger.create_session(session.id, session.tools.spec)
        return await session.start(keep)

    async def sessions(self) -> list[AsyncSession]:
        """This tenant's open sessions, whichever client made them. Those of jobs are not among them."""
        found = []
        for id in await self._ledger.list_sessions():
            with suppress(NotFoundError):
                found.append(await self.session(id=id))
        return found

    async def submit(
        self,
        agent: Submittable,
        prompt: Prompt,
        *,
        history: Sequence[Any] | str | bytes | None = None,
        files: FilesOrWorkspace = (),
        context: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        after: HasId | JobResult | str | None = None,
        key: str | None = None,
        key_scope: Literal["tenant", "group"] = "tenant",
        group: str | None = None,
        on_approval: OnApproval | None = None,
    ) -> AsyncJob:
        """Queue a job. Once this returns, the job is safe in the ledger.

        `prompt` is a text, or a list of texts and `Image`s. `history` is earlier messages from elsewhere.
        `after` continues a finished job's messages and workspace. The same request with the same `key`
        gives the first job, and a different one raises KeyClashError. With `key_scope="group"`, each group
        has keys of its own.
        """
        request = JobRequest(prompt, history, files, context, metadata, after, key, key_scope, group)
        summary = await submit_job(self.services, request, partial(agent.resolve, self))
        return AsyncJob(
            self.services, summary, agent.output_type, on_approval or agent.on_approval, agent.callbacks
        )

    async def job(
        self,
        id: str,
        *,
        agent: Submittable | None = None,
        tools: Iterable[Any] = (),
        on_approval: OnApproval | None = None,
    ) -> AsyncJob:
        """A job from any process. This one then runs the caller's tools in `tools`, or of its `agent`."""
        summary = (await self._ledger.read_job(check_id("job", id))).summary
        callbacks = Callbacks.of([agent, *tools])
        if callbacks.functions:
            callbacks.check_against(await self._ledger.read_spec(id))
        on_approval = on_approval or (agent.on_approval if agent else None)
        return AsyncJob(self.services, summary, agent and agent.output_type, on_approval, callbacks)

    async def jobs(
        self,
        *,
        group: str | None = None,
        status: str | None = None,
        limit: int | None = None,
        before: str | None = None,
    ) -> list[AsyncJob]:
        """Jobs, newest first. For the next page, pass the last one's id as `before`."""
        if status is not None and status not in list(JobStatus):
            raise UsageError(f"There is no status {status!r}. Choose from: {', '.join(JobStatus)}.")
        group, before = group and check_label("group", group), before and check_id("job", before)
        jobs: list[AsyncJob] = []
        while size := _PAGE if limit is None else max(0, min(_PAGE, limit - len(jobs))):
            page = await self._ledger.list_jobs(group, status, jobs[-1].id if jobs else before, size)
            jobs += [AsyncJob(self.services, summary) for summary in page]
            if len(page) < size:
                break
        return jobs

    def export(
        self,
        *,
        group: str | None = None,
        status: str | None = None,
        limit: int | None = None,
        brief: bool = False,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """A record of each job, oldest first. `limit` keeps the newest. `brief` omits messages and calls."""
        return export_jobs(self.services, group, status, limit=limit, brief=brief)

    def group(self, name: str) -> AsyncGroup:
        return AsyncGroup(self.services, name)

    async def groups(self, *, limit: int | None = None, before: str | None = None) -> list[GroupSummary]:
        """Groups, newest first. For the next page, pass the last one's name as `before`."""
        return await newest_groups(self._ledger, before, limit)

    async def counts(self, *, group: str | None = None) -> dict[JobStatus, int]:
        """How many jobs have each status."""
        return await self._ledger.count_jobs(group and check_label("group", group))

    def changes(
        self, after: str | Change | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Change, None]:
        """`ready`, and then each change of a job's status or pending requests, over all the tenant's jobs.

        `after` is a change, or its id, to resume from. A `gap` says that some were missed.
        """
        return follow_changes(self._ledger, after, timeout)

    async def status(self) -> StackStatus:
        """The live roles and the depth of each queue, over all tenants."""
        return await self._ledger.status()

    @property
    def _ledger(self) -> LedgerClient:
        return self.services.ledger
