"""What commands do for a file of MCP servers: say what each was given, and hand their changes over."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from toolcell.cli import console
from toolcell.cli.options import MCP_PREFIX, ToolOptions
from toolcell.client.blocking import Client, Job, Servers
from toolcell.client.servers import LocalCopy
from toolcell.client.workspace import AsyncWorkspace
from toolcell_proto.errors import UsageError
from toolcell_runtime.ledger.connection import run_now


def is_config(path: str) -> bool:
    return path.lower().endswith((".json", ".jsonc")) and not path.startswith(MCP_PREFIX)


def server_names(path: str, options: ToolOptions) -> list[str]:
    from toolcell.interop.mcp_config import ConfigFile

    return ConfigFile(path, options.servers).names


def check_options(configs: Sequence[str], options: ToolOptions, *, runs_jobs: bool) -> None:
    """A command without `runs_jobs` ends before its tools are used."""
    if not configs and (options.servers or options.share or options.write_back):
        raise UsageError("--server, --share and --write-back are for a .json file of MCP servers.")
    if options.servers and len(configs) > 1:
        raise UsageError('--server chooses from one file. With several, use "disabled": true in them.')
    if options.write_back and not runs_jobs:
        raise UsageError(
            "This command does not wait for the servers' changes, so it cannot --write-back. "
            "Get them later with `toolcell files ID --out DIR`, for which it prints each ID."
        )


def save_servers_of(client: Client, job: Job, out: Path) -> None:
    """Save the files of the job's MCP servers, which the command that submitted it had loaded."""
    names = {each.workspace_id: each.source.name for each in reversed(job.spec().agent.toolsets)}
    for id, name in names.items():
        if id:
            _save(client.workspace(id=id).inner, out, name)


def _save(workspace: AsyncWorkspace, out: Path, server: str) -> None:
    folder = out / re.sub(r"[^\w-]", "_", server)  # The name comes from the file.
    console.note_saved(len(run_now(workspace.download(folder))), folder)


@dataclass
class ServerFiles:
    """The servers' copies of the user's files. Their changes go to the originals, to `out`, or nowhere."""

    loaded: list[Servers] = field(default_factory=list)
    out: Path | None = None
    writes_back: bool = False
    downloaded: dict[LocalCopy, str | None] = field(default_factory=dict)

    def add(self, servers: Servers, out: Path | None, writes_back: bool) -> None:
        self.loaded.append(servers)
        self.out, self.writes_back = out, writes_back
        for toolset in servers.inner:
            name, grants = toolset.spec.source.name, ", ".join(toolset.spec.grants)
            line = f"{name}: {grants or 'no network and no secrets'}"
            if copy := servers.inner.copies.get(name):
                line += f"; {copy.describe() or 'files of its own'} (workspace {copy.workspace.id})"
            console.note(line, dim=True)

    def deliver(self) -> None:
        for servers in self.loaded if self.writes_back else ():
            if written := servers.write_back():
                console.note(f"Wrote back {console.counted(len(written), 'changed file')}.", dim=True)
        for copy, name in self._copies().items():
            version = run_now(copy.workspace.version())
            if self.out and self.downloaded.get(copy) != version:
                _save(copy.workspace, self.out, name)
                self.downloaded[copy] = version

    def finish(self, *, is_complete: bool) -> None:
        """Deliver the changes of a command that ran to its end. Say where any others can be had."""
        try:
            if is_complete:
                self.deliver()
        finally:
            for copy, name in self._copies().items():
                if run_now(copy.workspace.version()) not in (copy.version, self.downloaded.get(copy)):
                    offer = ", or pass --write-back next time" if copy.roots and not self.writes_back else ""
                    console.note(
                        f"{name} has changed its copy of the files, and not yours. "
                        f"Get it with `toolcell files {copy.workspace.id} --out DIR`{offer}.",
                        color="yellow",
                    )

    def _copies(self) -> dict[LocalCopy, str]:
        """Each with the name of the first server that has it."""
        pairs = [pair for servers in self.loaded for pair in servers.inner.copies.items()]
        return {copy: name for name, copy in reversed(pairs)}
