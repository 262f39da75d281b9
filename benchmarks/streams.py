"""What 500 open event streams cost `toolcell serve`, in threads and in the time of a call over HTTP."""

import argparse
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.report import ms, percentile_95, print_table, seconds_for
from tests.support.server import Server
from tests.support.stack import Stack, eventually

TOKEN = "token-for-the-benchmark"
STREAMS_PER_JOB = 5
TOOLS = b"""
from toolcell import Permissions, tool

@tool
def add(a: float, b: float) -> float:
    return a + b

@tool(permissions=Permissions(require_approval=True))
def wait_for_a_person() -> None:
    pass
"""


def read_until(stream: socket.socket, event_type: str) -> None:
    received = b""
    while f'"type":"{event_type}"'.encode() not in received:
        received += (more := stream.recv(65536))
        assert more, "The server closed a stream."


def open_stream(url: str, job_id: str) -> socket.socket:
    stream = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    stream.sendall(
        f"GET /v1/jobs/{job_id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
    )
    read_until(stream, "approval")
    return stream


def measure(server: Server, count: int, seconds: float) -> None:
    http = server.http(TOKEN)
    toolset = http.post("/v1/toolsets", files={"file": ("tools.py", TOOLS)}).json()["id"]
    waiting = {
        "prompt": "Wait.",
        "model": {"steps": [[{"tool": "wait_for_a_person"}]]},
        "toolsets": [toolset],
    }
    jobs = [http.post("/v1/jobs", json=waiting).json()["id"] for _ in range(-(-count // STREAMS_PER_JOB))]
    eventually(lambda: all(http.get(f"/v1/jobs/{job}").json()["pending"] for job in jobs))

    def call() -> None:
        answer = http.post(
            f"/v1/toolsets/{toolset}/calls", json={"tool": "add", "arguments": {"a": 15, "b": 27}}
        )
        assert answer.json()["output"] == 42

    def sample() -> tuple[int, list[float]]:
        """The server's threads, and the time of each call."""
        call()
        times, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            times.append(seconds_for(call))
        return len(list(Path(f"/proc/{server.process.pid}/task").iterdir())), times

    samples = {"0, before": sample()}
    with ExitStack() as held:
        streams = [held.enter_context(open_stream(server.url, jobs[n % len(jobs)])) for n in range(count)]
        samples[str(count)] = sample()
        for job in jobs:
            http.post(f"/v1/jobs/{job}/cancel")
        for stream in streams:  # So they were all alive throughout.
            read_until(stream, "finish")
    samples["0, after"] = sample()

    alone = statistics.mean(samples["0, before"][1] + samples["0, after"][1])
    print_table(
        ["Open streams", "Server threads", "Median call", "95th percentile", "Mean, against none"],
        [
            (
                name,
                threads,
                ms(statistics.median(times)),
                ms(percentile_95(times)),
                f"{statistics.mean(times) / alone:.2f}x",
            )
            for name, (threads, times) in samples.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    # Long enough to take in two of the polls that a silent stream makes.
    parser.add_argument("--seconds", type=float, default=10, help="for each of the three samples")
    options = parser.parse_args()
    quiet = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Stack(Path(folder), quiet)) as stack,
        Server(stack, {"default": TOKEN}) as server,
    ):
        measure(server, options.streams, options.seconds)


if __name__ == "__main__":
    main()
