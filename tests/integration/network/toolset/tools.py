# /// script
# dependencies = ["aiohttp", "httpx", "redis", "requests"]
# ///
"""Unmodified clients, under several kinds of network permission. The test writes `ports.json`."""

import json
from pathlib import Path

import clients

from toolcell import Permissions, tool

PORTS = json.loads(Path(__file__).with_name("ports.json").read_text())
BY_NAME = [
    *(f"web.test:{PORTS[name]}" for name in ("http", "https", "unlisted")),
    f"db.test:{PORTS['redis']}",
    f"localhost:{PORTS['redis']}",
    "*.open.test",
]

AT_IMPORT = clients.outcome_of(clients.with_urllib, f"http://web.test:{PORTS['http']}/import")


@tool(permissions=Permissions(network=True))
def anywhere(client: str, arguments: list):
    return getattr(clients, client)(*arguments)


@tool(permissions=Permissions(packages=True))
def no_host(client: str, arguments: list):
    return getattr(clients, client)(*arguments)


@tool(permissions=Permissions(network=["localhost"]))
def every_local_port(client: str, arguments: list):
    return getattr(clients, client)(*arguments)


@tool(permissions=Permissions(network=BY_NAME))
def by_name(client: str, arguments: list):
    return AT_IMPORT if client == "at_import" else getattr(clients, client)(*arguments)
