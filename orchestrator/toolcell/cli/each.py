"""`toolcell call --each`: one call for each line of a file, and one line of JSON for each result."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress

from toolcell.cli import console
from toolcell.cli.lines import numbered_lines, parse_line, progress_bar, show_wait
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UsageError
from toolcell_runtime.ledger.connection import AsyncConnection


class ArgumentsFile:
    """A regular file is checked whole before any call. A pipe can only be checked as it is read."""

    def __init__(self, path: Path) -> None:
        self._path = None if str(path) == "-" else path
        self.numbers: deque[int] = deque()
        """The numbers of the lines that have been read and have no result yet."""
        is_pipe = not self._path or path.is_fifo() or path.is_char_device()
        self.count = None if is_pipe else sum(1 for _ in self._lines("Nothing ran."))
        if self.count == 0:
            raise UsageError(f'{path} holds no calls. Write one a line, as in {{"a": 15, "b": 27}}.')

    async def read(self) -> AsyncIterator[str]:
        """In a thread that cannot keep the process alive, so that results go out while a pipe is silent."""
        loop, room = asyncio.get_running_loop(), threading.Semaphore(0)
        lines = asyncio.Queue[tuple[int, str] | Exception | None]()

        def send(line: tuple[int, str] | Exception | None) -> None:
            loop.call_soon_threadsafe(lines.put_nowait, line)

        def read() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                try:
                    for line in self._lines("Only the lines before it ran."):
                        send(line)
                        room.acquire()
                    send(None)
                except Exception as error:
                    send(error)

        threading.Thread(target=read, daemon=True).start()
        while line := await lines.get():
            if isinstance(line, Exception):
                raise line
            room.release()
            self.numbers.append(line[0])
            yield line[1]

    def _lines(self, consequence: str) -> Iterator[tuple[int, str]]:
        for number, text in numbered_lines(self._path):
            try:
                if not isinstance(parse_line(text), dict):
                    raise UsageError(
                        'A line is a JSON object with the arguments of one call, as in {"a": 1}.'
                    )
            except UsageError as error:
                place = self._path or "The standard input"
                raise UsageError(f"{place}, line {number}: {error} {consequence}") from None
            yield number, text


class _Tally:
    done = failed = last_line = 0

    def add(self, line: int, result: CallResult) -> None:
        self.done, self.failed, self.last_line = self.done + 1, self.failed + (not result.ok), line

    def __str__(self) -> str:
        return f"{self.done - self.failed} of {self.done} calls succeeded."


def call_each(toolset: AsyncToolset, name: str, file: ArgumentsFile, **options: Any) -> bool:
    """Whether every call succeeded. `options` are those of `map`."""
    refusal = toolset.find_tool(name, options["approved"])
    if isinstance(refusal, CallResult) and refusal.error:
        raise UsageError(refusal.error.message)
    tally = _Tally()
    try:
        with progress_bar() as bar:
            bar.add_task("", total=file.count)
            asyncio.run(_call_each(toolset, name, file, bar, tally, options))
    except KeyboardInterrupt:
        place = f"after line {tally.last_line}" if tally.done else "before the first result"
        warning = " Calls of later lines may have run." if file.numbers else ""
        advice = " To go on, run the same command again." if options["key"] else ""
        console.note(f"{tally} Stopped {place}.{warning}{advice}", color="yellow")
        raise
    console.note(str(tally), color="red" if tally.failed else None, dim=not tally.failed)
    return not tally.failed


async def _call_each(
    toolset: AsyncToolset,
    name: str,
    file: ArgumentsFile,
    bar: Progress,
    tally: _Tally,
    options: dict[str, Any],
) -> None:
    connection = AsyncConnection(toolset.services.stack.redis_url)
    services = toolset.services.with_ledger(connection, toolset.services.ledger.tenant)
    tools = AsyncToolset(services.telling(partial(show_wait, bar)), toolset.spec, toolset.archive)
    try:
        async with aclosing(tools.map(name, file.read(), **options)) as results:
            async for result in results:
                line = file.numbers.popleft()
                record = {"line": line, **console.result_record(result)}
                if sys.stdout.isatty() and not bar.disable:  # Above the bar, and not through it.
                    bar.console.out(console.as_json(record, ascii_only=True), highlight=False)
                else:
                    console.show_json(record)
                tally.add(line, result)
                failures = f"{tally.failed} failed" if tally.failed else ""
                bar.update(bar.task_ids[0], completed=tally.done, description=failures)
    finally:
        await connection.close()
