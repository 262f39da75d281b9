# /// script
# dependencies = ["aiohttp", "httpx", "redis", "requests"]
# ///
"""Unmodified clients with a bound secret, none of them told of a certificate.

The dependencies are those of the other toolset here, so that the two share an image.
"""

import asyncio
import base64
import contextlib
import ctypes
import json
import os
import re
import ssl
import subprocess
import urllib.request
from pathlib import Path

import aiohttp
import certifi
import httpx
import requests

from toolcell import Permissions, ToolContext, tool

AT_IMPORT = os.environ.get("KEY")
PORT = Path(__file__).with_name("port").read_text()
HOSTS = [f"api.test:{PORT}", f"other.test:{PORT}"]
NODE = """
const [url, headers] = process.argv.slice(1);
fetch(url, {headers: JSON.parse(headers)}).then(reply => reply.text()).then(console.log);
"""


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def with_basic(key):
    return {"X-Key": key, "Authorization": f"Basic {base64.b64encode(f'me:{key}'.encode()).decode()}"}


def with_urllib(url, key, context=None):
    request = urllib.request.Request(url, headers=with_basic(key))
    return urllib.request.urlopen(request, context=context).read().decode()


def with_certifi(url, key):
    return with_urllib(url, key, ssl.create_default_context(cafile=certifi.where()))


def with_requests(url, key):
    return requests.get(url, headers={"X-Key": key}, auth=("me", key)).text


def with_httpx(url, key):
    return httpx.get(url, headers={"X-Key": key}, auth=("me", key)).text


def with_aiohttp(url, key):
    async def get():
        async with aiohttp.request("GET", url, headers=with_basic(key)) as reply:
            return await reply.text()

    return asyncio.run(get())


def with_curl(url, key):
    return run("curl", "-sS", "--compressed", "--http2", "-H", f"X-Key: {key}", "-u", f"me:{key}", url)


def with_git(url, key):
    return run("git", "ls-remote", url.replace("//", f"//me:{key}@"))


def with_node(url, key):
    return run("node", "-e", NODE, url, json.dumps(with_basic(key)))


@tool(permissions=Permissions(network=HOSTS, secrets=["KEY"]))
def fetch(client: str, url: str) -> str:
    return globals()[f"with_{client}"](url.replace("$KEY", AT_IMPORT), AT_IMPORT)


@tool(permissions=Permissions(network=HOSTS))
def fetch_with_no_secret(client: str, url: str) -> str:
    return globals()[f"with_{client}"](url, "toolcell-KEY-placeholder")


@tool(permissions=Permissions(network=HOSTS, secrets=["KEY", "PLAIN"]))
def search(ctx: ToolContext, url: str, halves: list[str]) -> list[str]:
    """Where the two halves are found side by side, after a reply has echoed the key."""
    Path("/tmp/reply").write_text(with_urllib(url, ctx.secrets["KEY"]) + json.dumps(dict(ctx.secrets)))
    pattern = re.compile(
        b"%s()%s" % tuple(half.encode() for half in halves)
    )  # So they are never joined here.
    places = {"environment": [b"\0".join(os.environb.values())], "memory": memory(), "files": files()}
    return [place for place, contents in places.items() if any(map(pattern.search, contents))]


def memory():
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if mode.startswith("rw") and "(deleted)" not in line:
            yield (ctypes.c_char * (end - start)).from_address(start)


def files():
    written = [path for top in ("/tmp", "/toolset", "/dev/shm", "/etc") for path in Path(top).rglob("*")]
    for path in [*written, *Path("/proc").glob("[0-9]*/environ"), *Path("/proc").glob("[0-9]*/cmdline")]:
        with contextlib.suppress(OSError):
            yield path.read_bytes()
