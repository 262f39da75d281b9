"""A loopback server that counts outside effects, and tools that cause them."""

import socketserver
import threading
from collections import Counter
from contextlib import suppress

TOOLS = """
import os, socket, threading, time
from toolcell import Permissions, ToolContext, ToolFailure, tool

ADDRESS = ("localhost", PORT)
NETWORK = ["localhost:PORT"]


def act(name, seconds):
    with socket.create_connection(ADDRESS) as server:
        server.sendall(name.encode() + b"\\n")
        server.recv(1)
    time.sleep(seconds)
    return name


@tool(retries=2, permissions=Permissions(network=NETWORK, destructive=True))
def destroy(ctx: ToolContext, seconds: float = 0) -> str:
    return act(ctx.call_id, seconds)


@tool(permissions=Permissions(network=NETWORK, destructive=True))
def mark(label: str, seconds: float = 0.3) -> str:
    return act(label, seconds)

@tool(retries=2, timeout=30, permissions=Permissions(network=NETWORK))
def post(ctx: ToolContext, seconds: float = 0, crash: bool = False) -> str:
    act(ctx.call_id, seconds)
    if crash:
        os._exit(3)
    return ctx.call_id


@tool(retries=2, idempotent=True, permissions=Permissions(network=NETWORK))
def put(ctx: ToolContext, first_seconds: float = 0, crash_until: int = 0) -> int:
    act(ctx.call_id, first_seconds if ctx.attempt == 1 else 0)
    if ctx.attempt < crash_until:
        os._exit(3)
    return ctx.attempt


@tool(retries=2, permissions=Permissions(network=NETWORK, destructive=True))
def bounce(ctx: ToolContext, until: int, retryable: bool = True) -> int:
    act(ctx.call_id, 0)
    if ctx.attempt < until:
        raise ToolFailure("busy", "Try later.", retryable=retryable)
    return ctx.attempt


@tool(retries=3)
def echo(text: str = "", seconds: float = 0) -> str:
    time.sleep(seconds)
    return text


@tool(retries=1, timeout=2)
def slow_at_first(ctx: ToolContext) -> int:
    if ctx.attempt == 1:
        threading.Event().wait()
    return ctx.attempt
"""


class Effects(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.counts, self.lock = Counter(), threading.Lock()
        self.port = self.server_address[1]
        self.env = {"TOOLCELL_PRIVATE_HOSTS": f"localhost:{self.port}"}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def total(self):
        with self.lock:
            return self.counts.total()

    def load_tools(self, client, folder):
        path = folder / "effects.py"
        path.write_text(TOOLS.replace("PORT", str(self.port)))
        return client.load(path, allow=[f"network:localhost:{self.port}"])


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # Its worker was killed.
            if name := self.rfile.readline().strip().decode():
                with self.server.lock:
                    self.server.counts[name] += 1
                self.wfile.write(b".")
