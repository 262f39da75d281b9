"""Opens the commands' client. Its libraries are imported only now, so that `--help` stays quick."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient


def open_client(*, runs_jobs: bool = True, loads_tools: bool = False) -> "CommandClient":
    from toolcell.cli.client import CommandClient

    return CommandClient(runs_jobs=runs_jobs, loads_tools=loads_tools)
