"""Lets code in the gate answer one of a tool's connections, as a server would."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager


@asynccontextmanager
async def local_server(
    serve: Callable[[socket.socket], Coroutine[None, None, None]],
) -> AsyncIterator[socket.socket]:
    """A socket whose other end `serve` has, until it returns or the block ends.

    An error in `serve` is raised here. Left in its task, asyncio would log its text, which may hold a secret.
    """
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        try:
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(serve(far))
                serving.add_done_callback(lambda _: far.close())
                yield near
                serving.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
