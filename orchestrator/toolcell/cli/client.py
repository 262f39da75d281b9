"""The client that commands use: it shows progress, and loads tools as the options name them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from typer import Exit

from toolcell.cli import console
from toolcell.cli.grants import assign_grants
from toolcell.cli.options import CODE, MCP_PREFIX, ToolOptions, parse_env
from toolcell.cli.servers import ServerFiles, check_options, is_config, server_names
from toolcell.client.blocking import Client, Toolset
from toolcell.client.client import AsyncClient
from toolcell.client.servers import owner_of, tell_apart
from toolcell.client.services import connect
from toolcell.client.workspace import Workspace
from toolcell.coding import code_tools
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.jobs import JobResult
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.progress import read_progress
from toolcell_runtime.ledger.script import DamagedValueError


class CommandClient(Client):
    def __init__(self, *, runs_jobs: bool = True, loads_tools: bool = False) -> None:
        """Without `runs_jobs`, an embedded stack leaves the jobs that it is given in the queue."""
        services = connect(BlockingConnection, None, None, console.progress.show, spare_worker=loads_tools)
        self.services = replace(services, runs_jobs=runs_jobs)
        self.inner = AsyncClient.over(self.services)
        self.stack = self.services.stack
        self.server_files = ServerFiles()

    def __exit__(self, failure: object = None, *_: object) -> None:
        try:
            console.end_line()
            self.server_files.finish(is_complete=failure in (None, Exit))
        finally:
            self.close()

    def failure_of(self, job_id: str) -> JobResult | None:
        """The result of a job that failed, without its messages."""
        with suppress(NotFoundError, DamagedValueError):
            return run_now(read_progress(self.services.ledger, job_id)).failure
        return None

    def load_tools(
        self,
        paths: Sequence[str],
        options: ToolOptions,
        *,
        as_session: bool = False,
        out: Path | None = None,
    ) -> list[Toolset]:
        """With `as_session`, the code tools keep their state through a job or an MCP connection.

        `out` gets the files of MCP servers that have their own, when the command ends.
        """
        configs = [path for path in paths if is_config(path)]
        others = [path for path in paths if path not in configs]
        if options.packages and not (
            configs or any(path == CODE or path.startswith(MCP_PREFIX) for path in paths)
        ):
            raise UsageError(
                "--package is for `code` and MCP servers. A tool file names its own packages, at its top:\n"
                f"# /// script\n# dependencies = {console.as_json(options.packages)}\n# ///"
            )
        if not paths and options != ToolOptions():
            raise UsageError("--allow, --image and --isolation apply to tools. Name some with --tools PATH.")
        check_options(configs, options, runs_jobs=self.services.runs_jobs)
        names = {path: server_names(path, options) for path in configs}
        servers = {f"{path}:{name}": name for path in configs for name in names[path]}
        grants = assign_grants(others, options.allow or (), servers)
        toolsets = [self._load(path, grants[path], options, as_session) for path in others]
        for path in configs:
            allow = {name: grants[f"{path}:{name}"] for name in names[path]}
            loaded = self.load_mcp_config(
                path,
                allow=allow,
                only=allow,
                share=options.share or (),
                env=parse_env(options.env),
                dependencies=options.packages or (),
                image=options.image,
                isolation=options.isolation,
            )
            self.server_files.add(loaded, out, options.write_back)
            toolsets += loaded
        return [Toolset(toolset) for toolset in tell_apart([toolset.inner for toolset in toolsets])]

    def owner_of(self, tool: str, toolsets: Sequence[Toolset]) -> Toolset:
        return Toolset(owner_of(tool, [toolset.inner for toolset in toolsets]))

    def find_workspace(self, id: str) -> Workspace:
        """The files of a job, or of a session that is open or closed."""
        with suppress(NotFoundError):
            return self.session(id=id).files
        with suppress(NotFoundError):
            return self.job(id).files
        try:
            return self.workspace(id=id)
        except NotFoundError:
            raise NotFoundError(
                f"There is no job or session {id[:40]!r}. `toolcell jobs` and `toolcell sessions` list them."
            ) from None

    def check_group(self, group: str) -> None:
        if not any(self.counts(group=group).values()):
            raise NotFoundError(
                f"There are no jobs in the group {group!r}. `toolcell groups` lists the groups."
            )

    def note_if_nothing_runs(self, watch: str) -> None:
        """An embedded stack ends with this command, so say how to run the work that it has queued."""
        if self.stack.id:
            console.note(
                f"No stack is running. `toolcell watch {watch}` runs it, and so does `toolcell up`.", dim=True
            )

    def _load(self, path: str, allow: Sequence[str], options: ToolOptions, as_session: bool) -> Toolset:
        packages, image, isolation = options.packages or (), options.image, options.isolation
        env = parse_env(options.env)
        if path.startswith(MCP_PREFIX):
            command = path.removeprefix(MCP_PREFIX)
            return self.load_mcp(
                command, dependencies=packages, image=image, allow=allow, env=env, isolation=isolation
            )
        if path == CODE:
            tools = code_tools(packages, allow=allow, env=env)
            return self.load(tools.as_session() if as_session else tools, image=image, isolation=isolation)
        return self.load(path, allow=allow, env=env, image=image, isolation=isolation)
