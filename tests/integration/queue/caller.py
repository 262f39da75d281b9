"""A program that makes destructive calls and prints each outcome. The chaos test stalls and kills it."""

import asyncio
import json
import socket
import sys

from toolcell import AsyncClient, caller_tool

MAX_CALLS = 1000


async def keep_calling(tools, name, keyed):
    for number in range(MAX_CALLS):
        label = f"{name} {number}"
        result = await tools.call("mark", {"label": label}, key=label if keyed else None, approved=True)
        print(json.dumps([label, result.error and result.error.model_dump()]), flush=True)


async def main(path, port, name, job_id):
    @caller_tool
    async def hold() -> None:
        with socket.create_connection(("localhost", int(port))) as server:
            server.sendall(f"held {job_id}\n".encode())
            server.recv(1)
        await asyncio.Event().wait()

    async with AsyncClient() as client:
        await client.job(job_id, tools=[hold])
        tools = await client.load(path, allow=[f"network:localhost:{port}"])
        await asyncio.gather(*(keep_calling(tools, f"{name} {keyed}", keyed) for keyed in (False, True)))


asyncio.run(main(*sys.argv[1:]))
