"""What the network gate costs, against the same code on a direct loopback connection."""

import argparse
import http.client
import inspect
import socket
import ssl
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.report import median_seconds, print_table
from tests.support.gate import serving
from tests.support.https import make_authority, web_service
from tests.support.stack import Stack

TOOL = """
import http.client, socket, ssl, statistics, time
from toolcell import Permissions, ToolContext, tool

@tool
def plain(): ...

@tool(permissions=Permissions(network=True))
def idle(): ...

@tool(permissions=Permissions(network=True))
def opaque(port: int, count: int): return time_requests(port, count)

@tool(permissions=Permissions(network=True, secrets=["KEY"]))
def bound(ctx: ToolContext, port: int, count: int): return time_requests(port, count, ctx.secrets["KEY"])

@tool(permissions=Permissions(network=True))
"""
KEY = "sk-9fQx7Lm2Zp4Tt8Vw1"
MEGABYTE = bytes(1024 * 1024)


def measure(port: int, what: str, count: int) -> float:
    """Seconds for each connection, round trip or megabyte. It runs both here and in a sandbox."""

    def exchange(connection: socket.socket) -> None:
        connection.sendall(b"e")
        connection.recv(1)

    samples = []
    with socket.create_connection(("127.0.0.1", port)) as kept:
        start, buffer = time.perf_counter(), bytearray(1024 * 1024)
        if what == "download":
            kept.sendall(b"d" * count)
            kept.shutdown(socket.SHUT_WR)
            while kept.recv_into(buffer):
                pass
        elif what == "upload":
            kept.sendall(b"u")
            for _ in range(count):
                kept.sendall(buffer)
            kept.shutdown(socket.SHUT_WR)
            kept.recv(1)
        else:
            for _ in range(count):
                start = time.perf_counter()
                if what == "connect":
                    with socket.create_connection(("127.0.0.1", port)) as fresh:
                        exchange(fresh)
                else:
                    exchange(kept)
                samples.append(time.perf_counter() - start)
        return statistics.median(samples) if samples else (time.perf_counter() - start) / count


def time_requests(port: int, count: int, key: str = "none", authority: str | None = None) -> float:
    """Seconds for an HTTPS request on an open connection, whose reply echoes the key."""
    context, samples = ssl.create_default_context(cafile=authority), []
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
    for _ in range(count):
        start = time.perf_counter()
        connection.request("GET", "/", headers={"Authorization": f"Bearer {key}"})
        connection.getresponse().read()
        samples.append(time.perf_counter() - start)
    connection.close()
    return statistics.median(samples)


def measure_bound_secret(folder: Path, path: Path, count: int) -> list[str]:
    authority, tls = make_authority(folder)
    with web_service(tls) as service:
        environment = {
            "TOOLCELL_PRIVATE_HOSTS": f"127.0.0.1:{service.port}",
            "TOOLCELL_SECRET_KEY": KEY,
            "TOOLCELL_SECRET_HOSTS__KEY": "127.0.0.1",
            "SSL_CERT_FILE": str(authority),
        }
        stack = Stack(folder, environment, orchestrators=0)
        try:
            tools = stack.client().load(path, allow=["network", "secret:KEY"])
            direct = time_requests(service.port, count, authority=str(authority))
            opaque, bound = (
                tools.call(name, {"port": service.port, "count": count}).output
                for name in ("opaque", "bound")
            )
        finally:
            stack.close()
        assert service.requests[-1]["authorization"] == f"Bearer {KEY}"
    return [
        "An HTTPS request",
        *(f"{each * 1000:.2f} ms" for each in (direct, opaque, bound, bound - opaque)),
    ]


def obey(connection: socket.socket) -> None:
    while (order := connection.recv(1)) in (b"e", b"d"):
        connection.sendall(MEGABYTE if order == b"d" else order)
    buffer = bytearray(len(MEGABYTE))
    while connection.recv_into(buffer):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--count", type=int, default=300, help="connections, round trips, megabytes and calls"
    )
    count = parser.parse_args().count
    with tempfile.TemporaryDirectory() as folder, serving(obey) as server:
        path = Path(folder, "tools.py")
        path.write_text(TOOL + inspect.getsource(measure) + inspect.getsource(time_requests))
        stack = Stack(Path(folder), {"TOOLCELL_PRIVATE_HOSTS": f"127.0.0.1:{server.port}"}, orchestrators=0)
        try:
            tools = stack.client().load(path, allow=["network"])
            rows = []
            for what in ("connect", "round trip", "download", "upload"):
                result = tools.call("measure", {"port": server.port, "what": what, "count": count})
                assert result.ok, result.error
                rows.append(_row(what, measure(server.port, what, count), result.output))
            plain, idle = (
                median_seconds(lambda name=name: tools.call(name), count, 0.01) for name in ("plain", "idle")
            )
        finally:
            stack.close()
        # This stack trusts only a private authority, so it needs the image that the first has built.
        Path(folder, "bound").mkdir()
        secret_row = measure_bound_secret(Path(folder, "bound"), path, count)
    print_table(["Over loopback", "Direct", "Through the gate", "Cost"], rows)
    print_table(["", "No network", "Network granted", "Cost"], [_row("an empty call", plain, idle)])
    print_table(
        ["On an open connection", "Direct", "Through the gate", "With a bound secret", "It adds"],
        [secret_row],
    )


def _row(what: str, without: float, through: float) -> list[str]:
    is_rate = what.endswith("load")
    shown = [f"{1 / each:,.0f} MB/s" if is_rate else f"{each * 1000:.2f} ms" for each in (without, through)]
    return [what.capitalize(), *shown, f"{through / without:.1f}x"]


if __name__ == "__main__":
    main()
