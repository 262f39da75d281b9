"""The client: where toolsets are loaded, sessions are opened and jobs are submitted."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from toolcell.client.answering import stop_serving
from toolcell.client.callees import load_with_callees
from toolcell.client.caller_tools import Callbacks
from toolcell.client.checks import Prompt, check_context, check_id, check_label, check_prompt
from toolcell.client.exports import export_jobs
from toolcell.client.group import AsyncGroup, newest_groups
from toolcell.client.history_import import ImportedHistory, import_history
from toolcell.client.job import AsyncJob, OnApproval
from toolcell.client.loading import Loading
from toolcell.client.opening import opening
from toolcell.client.servers import AsyncServers, load_servers
from toolcell.client.services import Archive, OnWaiting, Services, connect
from toolcell.client.session import AsyncSession
from toolcell.client.toolset import AsyncToolset, HasId
from toolcell.client.workspace import (
    AsyncWorkspace,
    FilesOrWorkspace,
    add_files,
    content_digest,
    create_workspace,
    overlay_files,
    store_files,
)
from toolcell.coding import CodeTools, code_tools
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES, TIMEOUT_SECONDS
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import parse_grants
from toolcell_proto.jobs import AgentSpec, JobResult, JobSpec, JobStatus
from toolcell_proto.permissions import Permissions
from toolcell_proto.sessions import job_session_id
from toolcell_proto.tools import APPROVAL_SECONDS, Isolation, Origin, ToolsetSource
from toolcell_runtime.bundles import Options, pack
from toolcell_runtime.ledger.changes import Change, follow_changes
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import AsyncConnection
from toolcell_runtime.ledger.groups import GroupSummary
from toolcell_runtime.ledger.idempotency import check_same_request, digest, origin_of
from toolcell_runtime.ledger.status import StackStatus
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import Files
from toolcell_runtime.telemetry import caller_context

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
            return await self._load_code_tools(path, parse_grants(allow), options)
        source, archive = await self.services.offload(pack, Path(path), **options)
        return await self.load_bundle(source, archive, allow=allow, origin=origin_of(path))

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
        loading = Loading(self.services, source, archive, allow, origin)
        await self.services.offload(self.services.stack.expect_load, source)
        await self.services.start_roles("worker")
        toolset = loading.finish(await loading.work.perform())
        await self._ledger.save_toolset(toolset.id, toolset.spec)
        return toolset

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
        group = None if group is None else check_label("group", group)
        id = await self._job_id_for(key, key_scope, group)
        earlier = None if after is None else await self._ledger.read_spec(check_id("job", _job_id(after)))
        text, parts = check_prompt(prompt)
        if history and earlier:
            raise UsageError("A job continues a history= or another job, and not both. Leave one out.")
        if self.services.runs_jobs:
            await self.services.start_roles("orchestrator")
        agent_spec, archives = await agent.resolve(self)
        if self.services.runs_jobs:  # Only now, since a load that starts the worker gives it a head start.
            await self.services.start_roles("worker")
        check_fields("agent", agent_spec)
        _check_files_are_seen(agent_spec, files)
        imported = ImportedHistory()
        if history is not None:
            imported = await self.services.offload(import_history, history, agent_spec.instructions)
        given = await store_files(self.services, files)
        spec = JobSpec(
            id=id,
            tenant=self._ledger.tenant,
            agent=agent_spec,
            prompt=text,
            prompt_parts=parts,
            history_length=imported.length,
            history_digest=imported.digest,
            context=check_context(context),
            metadata=check_context(metadata, "metadata"),
            group=group,
            key=key,
            files_digest=key and await content_digest(self.services, given),
            after=earlier and earlier.id,
            conversation_id=earlier.conversation_id if earlier else id,
            trace=caller_context(),
        )
        inherited = await self._final_files(earlier.id) if earlier else None
        manifest = await overlay_files(self.services, given, inherited)
        submit = partial(self._ledger.submit_job, spec, manifest, imported.text)
        summary = await self.services.with_bundles(archives, submit)
        if key is not None:
            check_same_request(await self._ledger.read_spec(id), spec)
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

    async def _load_code_tools(
        self, tools: CodeTools, grants: Iterable[str], options: Options
    ) -> AsyncToolset:
        if tools.calls:
            load_code = partial(self._load_code_tools, grants=grants, options=options)
            load_file = partial(self.load, allow=[*grants, *tools.grants])
            return await load_with_callees(self.services, tools, load_code, load_file)
        tools = tools.granted(grants)
        source, archive = await self.services.offload(tools.pack, **options)
        grants = parse_grants([*grants, *tools.grants])
        if not tools.is_session:
            return await self.load_bundle(source, archive, allow=grants)
        # Each session and each job loads these, and their source alone decides what a sandbox finds.
        name = digest([source.id, grants])
        if spec := await self._ledger.find_toolset(name):
            await self.services.start_roles("worker")
            return AsyncToolset(self.services, spec, Archive(source.bundle, archive))
        toolset = await self.load_bundle(source, archive, allow=grants)
        await self._ledger.save_toolset(name, toolset.spec)
        return toolset

    async def _final_files(self, job_id: str) -> str | None:
        """A job's session commits its files, and is saved, a moment after the job has finished."""
        summary = (await self._ledger.read_job(job_id)).summary
        if summary.parent_id:
            raise UsageError(f"Job {job_id} is a sub-agent's. Continue {summary.ancestor_ids[-1]} instead.")
        if not summary.status.finished:
            raise UsageError(f"Job {job_id} has not finished. Wait for its result before continuing it.")
        await self._ledger.wait_until_released(job_session_id(job_id))
        return await self._ledger.workspace_head(job_id)

    async def _job_id_for(self, key: str | None, key_scope: str, group: str | None) -> str:
        of_tenant = self.services.new_id(key, "job")
        if key is None or group is None:
            return of_tenant
        of_group = self.services.new_id(key, "job", group)
        own, other = (of_group, of_tenant) if key_scope == "group" else (of_tenant, of_group)
        with suppress(NotFoundError):  # The group may have this job already, by a key of the other scope.
            if (await self._ledger.read_job(other)).summary.group == group:
                return other
        return own


def _check_files_are_seen(agent: AgentSpec, files: FilesOrWorkspace) -> None:
    """A session's tools, and a server that has files of its own, do not work on the job's."""
    users = [each for each in agent.all_toolsets if any(tool.permissions.filesystem for tool in each.tools)]
    places = {each.workspace_id or each.session_id for each in users}
    if files and places and None not in places and getattr(files, "id", None) not in places:
        if all(each.workspace_id for each in users):
            raise UsageError(
                "The agent's MCP servers work on the paths that their entries name, so they would not see "
                "the job's files. Name the files there instead."
            )
        raise UsageError(
            "The agent's tools belong to a session, so they would not see the job's files. Give them to the "
            "session instead, with client.session(files=[...]) or session.files.write()."
        )


def _job_id(job: HasId | JobResult | str) -> str:
    return job.job_id if isinstance(job, JobResult) else job if isinstance(job, str) else job.id
