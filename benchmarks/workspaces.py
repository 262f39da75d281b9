"""What moving a workspace costs: one large file, many small ones, and nothing at all.

python -m benchmarks.workspaces [MEGABYTES] [SMALL_FILES]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import median_seconds, ms, print_table, seconds_for
from tests.support.stack import Stack
from toolcell import Client, Toolset, code_tools
from toolcell.client.workspace import Workspace
from toolcell_proto.limits import MB

# A byte at the front moves all the rest, so that no chunk is already stored.
REWRITE = """
import pathlib
for path in list(pathlib.Path().glob("*/*")):
    path.write_bytes(b"!" + path.read_bytes())
"""


def main(megabytes: int = 200, small_files: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stack = Stack(folder, orchestrators=0)
        try:
            client = stack.client()
            tools = client.load_bundle(*code_tools().pack())
            nothing = partial(run, tools, client.workspace(), "true")
            nothing()
            idle_seconds = median_seconds(nothing, 50, pause_seconds=0.02)
            rows = [
                [label, *measure(client, tools, source, idle_seconds, stack.workers[0].pid)]
                for label, source in [
                    (f"One file of {megabytes} MB", make_files(folder / "large", 1, megabytes * MB)),
                    (f"{small_files:,} files of 1 kB", make_files(folder / "small", small_files, 1024)),
                ]
            ]
        finally:
            stack.close()
    print(f"A shell command on an empty workspace takes {ms(idle_seconds)}. The calls below add:\n")
    headings = ["Workspace", "Upload", "First call", "Second call", "Second / first", "Add a file"]
    print_table([*headings, "Rewrite all", "Download", "Worker's growth"], rows)


def measure(client: Client, tools: Toolset, source: Path, idle_seconds: float, worker: int) -> list[str]:
    def added_seconds(command: str, count: int = 1, tool: str = "run_shell") -> float:
        return median_seconds(partial(run, tools, workspace, command, tool), count, 0.02) - idle_seconds

    made: list[Workspace] = []
    upload = seconds_for(lambda: made.append(client.workspace([source])))
    (workspace,) = made
    Path(f"/proc/{worker}/clear_refs").write_text("5")  # Resets the peak.
    before_bytes = memory_bytes(worker, "VmRSS")
    first, second = added_seconds("true"), added_seconds("true")
    one_more = added_seconds("date +%N > new", 5)
    rewrite = added_seconds(REWRITE, tool="run_python")
    growth_bytes = memory_bytes(worker, "VmHWM") - before_bytes
    download = seconds_for(partial(workspace.download, source.with_suffix(".out")))
    run(tools, client.workspace(), "true")  # So that the next measurement does not pay to remove these.
    times = [
        *map(ms, (upload, first, second)),
        f"{second / first:.3f}",
        *map(ms, (one_more, rewrite, download)),
    ]
    return [*times, f"{growth_bytes / MB:.0f} MB"]


def run(tools: Toolset, workspace: Workspace, command: str, tool: str = "run_shell") -> None:
    result = tools.call(tool, {"command" if tool == "run_shell" else "code": command}, workspace=workspace)
    assert result.ok and result.output["exit_code"] == 0, result


def make_files(folder: Path, count: int, size: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / str(number)).write_bytes(os.urandom(size))
    return folder


def memory_bytes(process: int, field: str) -> int:
    return int(Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
