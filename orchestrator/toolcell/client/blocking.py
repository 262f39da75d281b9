"""The client and what it gives, for code with no event loop. All are safe from many threads."""

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from toolcell.client.client import AsyncClient
from toolcell.client.group import Group
from toolcell.client.job import AsyncJob
from toolcell.client.servers import AsyncServers
from toolcell.client.services import OnWaiting, Services, connect
from toolcell.client.session import AsyncSession
from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import Workspace
from toolcell.client.wrappers import BlockingWrapper, blocking, blocking_as, iterating
from toolcell_proto.events import ApprovalRequested, ToolRequested
from toolcell_proto.jobs import JobStatus
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.status import JobSummary, Waiting
from toolcell_runtime.settings import Settings

T = TypeVar("T", AsyncToolset, AsyncServers)


class _HasTools(BlockingWrapper[T]):
    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        return self.inner.tools

    def only(self, *names: str) -> Self:
        return type(self)(self.inner.only(*names))

    def without(self, *names: str) -> Self:
        return type(self)(self.inner.without(*names))

    def schemas(self, format: str = "openai") -> list[dict[str, Any]]:
        return self.inner.schemas(format)


class Toolset(_HasTools[AsyncToolset]):
    call = blocking(AsyncToolset.call)
    map = iterating(AsyncToolset.map)

    @property
    def id(self) -> str:
        return self.inner.id

    def functions(self, **options: Any) -> list[Callable[..., Any]]:
        from toolcell.interop.functions import as_functions

        return as_functions(self.tools, self.inner.wire_names, self.call, options)


class Servers(_HasTools[AsyncServers]):
    __doc__ = AsyncServers.__doc__

    call = blocking(AsyncServers.call)
    map = iterating(AsyncServers.map)
    write_back = blocking(AsyncServers.write_back)

    def __iter__(self) -> Iterator[Toolset]:
        return (Toolset(toolset) for toolset in self.inner)

    def __getitem__(self, name: str) -> Toolset:
        return Toolset(self.inner[name])

    @property
    def files(self) -> dict[str, Workspace]:
        return {name: Workspace(workspace) for name, workspace in self.inner.files.items()}

    def functions(self, **options: Any) -> list[Callable[..., Any]]:
        return [function for toolset in self for function in toolset.functions(**options)]


class Session(BlockingWrapper[AsyncSession]):
    __doc__ = AsyncSession.__doc__

    run_python = blocking(AsyncSession.run_python)
    run_shell = blocking(AsyncSession.run_shell)
    close = blocking(AsyncSession.close)
    delete = blocking(AsyncSession.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        run_now(self.inner.__aexit__(failure))

    @property
    def id(self) -> str:
        return self.inner.id

    @property
    def files(self) -> Workspace:
        return Workspace(self.inner.files)

    @property
    def tools(self) -> Toolset:
        return Toolset(self.inner.tools)

    def fork(self, *, keep: bool = False) -> Self:
        return type(self)(run_now(self.inner.fork(keep=keep)))


class Job(BlockingWrapper[AsyncJob]):
    state = blocking(AsyncJob.state)
    spec = blocking(AsyncJob.spec)
    spans = blocking(AsyncJob.spans)
    trace_link = blocking(AsyncJob.trace_link)
    history = blocking(AsyncJob.history)
    events = iterating(AsyncJob.events)
    result = blocking(AsyncJob.result)
    approve = blocking(AsyncJob.approve)
    deny = blocking(AsyncJob.deny)
    answer = blocking(AsyncJob.answer)
    cancel = blocking(AsyncJob.cancel)
    retry = blocking(AsyncJob.retry)
    delete = blocking(AsyncJob.delete)
    resume = blocking(AsyncJob.resume)

    @property
    def id(self) -> str:
        return self.inner.id

    @property
    def trace_id(self) -> str:
        return self.inner.trace_id

    @property
    def summary(self) -> JobSummary:
        return self.inner.summary

    @property
    def status(self) -> JobStatus:
        return run_now(self.inner.status())

    @property
    def waiting(self) -> Waiting | None:
        return run_now(self.inner.waiting())

    @property
    def pending(self) -> list[ApprovalRequested]:
        return run_now(self.inner.pending())

    @property
    def requests(self) -> list[ToolRequested]:
        return run_now(self.inner.requests())

    @property
    def files(self) -> Workspace:
        return Workspace(self.inner.files)


def _jobs(jobs: list[AsyncJob]) -> list[Job]:
    return [Job(job) for job in jobs]


def _sessions(sessions: list[AsyncSession]) -> list[Session]:
    return [Session(session) for session in sessions]


class Client(BlockingWrapper[AsyncClient]):
    __doc__ = AsyncClient.__doc__

    def __init__(
        self,
        *,
        tenant: str | None = None,
        settings: Settings | None = None,
        on_waiting: OnWaiting | None = None,
    ) -> None:
        super().__init__(AsyncClient.over(connect(BlockingConnection, tenant, settings, on_waiting)))

    @classmethod
    def over(cls, services: Services) -> Self:
        client = cls.__new__(cls)
        client.inner = AsyncClient.over(services)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncClient.close)
    load = blocking_as(Toolset, AsyncClient.load)
    load_mcp = blocking_as(Toolset, AsyncClient.load_mcp)
    load_mcp_config = blocking_as(Servers, AsyncClient.load_mcp_config)
    load_bundle = blocking_as(Toolset, AsyncClient.load_bundle)
    toolset = blocking_as(Toolset, AsyncClient.toolset)
    workspace = blocking_as(Workspace, AsyncClient.workspace)
    session = blocking_as(Session, AsyncClient.session)
    sessions = blocking_as(_sessions, AsyncClient.sessions)
    submit = blocking_as(Job, AsyncClient.submit)
    job = blocking_as(Job, AsyncClient.job)
    jobs = blocking_as(_jobs, AsyncClient.jobs)
    counts = blocking(AsyncClient.counts)
    export = iterating(AsyncClient.export)
    changes = iterating(AsyncClient.changes)
    groups = blocking(AsyncClient.groups)
    status = blocking(AsyncClient.status)

    def group(self, name: str) -> Group:
        return Group(self.inner.group(name))
