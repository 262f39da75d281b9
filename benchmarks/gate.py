"""What the network gate costs, against the same code on a direct loopback connection."""

import argparse
import inspect
import socket
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.report import median_seconds, print_table
from tests.support.gate import serving
from tests.support.stack import Stack

TOOL = """
import socket, statistics, time
from toolcell import Permissions, tool

@tool
def plain(): ...

@tool(permissions=Permissions(network=True))
def idle(): ...

@tool(permissions=Permissions(network=True))
"""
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
        path.write_text(TOOL + inspect.getsource(measure))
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
    print_table(["Over loopback", "Direct", "Through the gate", "Cost"], rows)
    print_table(["", "No network", "Network granted", "Cost"], [_row("an empty call", plain, idle)])


def _row(what: str, without: float, through: float) -> list[str]:
    is_rate = what.endswith("load")
    shown = [f"{1 / each:,.0f} MB/s" if is_rate else f"{each * 1000:.2f} ms" for each in (without, through)]
    return [what.capitalize(), *shown, f"{through / without:.1f}x"]


if __name__ == "__main__":
    main()
