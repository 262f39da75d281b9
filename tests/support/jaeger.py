"""A real Jaeger on loopback, and its traces read back as trees."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.support.components import free_port, missing

IMAGE = "jaegertracing/jaeger:2.23.0"
UNUSED_LISTENERS = (
    "admin.http.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)

_open = build_opener(ProxyHandler({})).open


@dataclass
class Node:
    id: str
    parent_id: str | None
    name: str
    service: str
    start_us: int
    duration_us: int
    tags: dict[str, str]
    """As text, because Jaeger 1 receives them so."""
    children: list["Node"] = field(default_factory=list)

    def named(self, prefix):
        return [child for child in self.children if child.name.startswith(prefix)]


@dataclass
class Trace:
    spans: list[Node]

    def __post_init__(self):
        self.spans.sort(key=lambda span: span.start_us)
        by_id = {span.id: span for span in self.spans}
        self.roots = [span for span in self.spans if span.parent_id is None]
        self.orphans = [span for span in self.spans if span.parent_id and span.parent_id not in by_id]
        for span in self.spans:
            if span.parent_id in by_id:
                by_id[span.parent_id].children.append(span)

    @property
    def root(self):
        (root,) = self.roots
        return root

    def named(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]


@dataclass
class Jaeger:
    url: str
    exporter_env: dict[str, str]

    @property
    def env(self):
        """The variables that point a role or a command at this Jaeger."""
        return self.exporter_env | {
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "TOOLCELL_JAEGER_URL": self.url,
        }

    def trace(self, trace_id, until=lambda trace: trace.roots, seconds=60):
        """The trace, once `until` holds for it. Each process sends its spans in its own time."""
        deadline = time.monotonic() + seconds
        while not until(trace := Trace(self._spans(trace_id))):
            assert time.monotonic() < deadline, f"Jaeger has only {[span.name for span in trace.spans]}"
            time.sleep(0.1)
        return trace

    def _spans(self, trace_id):
        try:
            with _open(f"{self.url}/api/traces/{trace_id}", timeout=10) as response:
                (found,) = json.load(response)["data"]
        except OSError:
            return []
        return [
            Node(
                id=span["spanID"],
                parent_id=next((reference["spanID"] for reference in span["references"]), None),
                name=span["operationName"],
                service=found["processes"][span["processID"]]["serviceName"],
                start_us=span["startTime"],
                duration_us=span["duration"],
                tags={tag["key"]: _as_text(tag["value"]) for tag in span["tags"]},
            )
            for span in found["spans"]
        ]


@contextmanager
def running_jaeger():
    """Jaeger 2 where Docker has its image, and otherwise the program that set-up installs."""
    ui, intake = free_port(), free_port()
    with _container(ui, intake) if _image_is_present() else _program(ui, intake) as exporter_env:
        jaeger = Jaeger(f"http://127.0.0.1:{ui}", exporter_env)
        _wait_for(jaeger.url)
        yield jaeger


@contextmanager
def _container(ui, intake):
    ports = [f"--publish=127.0.0.1:{ui}:16686", f"--publish=127.0.0.1:{intake}:4318"]
    container = subprocess.check_output(["docker", "run", "--detach", *ports, IMAGE], text=True).strip()
    try:
        yield {
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{intake}/v1/traces",
        }
    finally:
        subprocess.run(["docker", "rm", "--force", container], capture_output=True)


@contextmanager
def _program(ui, intake):
    name = "jaeger-all-in-one"
    program = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if not program:
        missing(f"Jaeger needs the image {IMAGE} or the program {name}.")
    ports = dict.fromkeys(UNUSED_LISTENERS, 0) | {
        "collector.grpc-server.host-port": free_port(),
        "collector.zipkin.host-port": intake,
        "query.grpc-server.host-port": free_port(),
        "query.http-server.host-port": ui,
    }
    flags = [f"--{listener}=127.0.0.1:{port}" for listener, port in ports.items()]
    process = subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        # This release predates OTLP.
        yield {
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{intake}/api/v2/spans",
        }
    finally:
        process.kill()
        process.wait()


def _image_is_present():
    inspect = ["docker", "image", "inspect", IMAGE]
    return shutil.which("docker") and subprocess.run(inspect, capture_output=True).returncode == 0


def _wait_for(url):
    deadline = time.monotonic() + 60
    while True:
        try:
            return _open(url, timeout=10).close()
        except OSError:
            assert time.monotonic() < deadline, "Jaeger did not start."
            time.sleep(0.05)


def _as_text(value):
    return value if isinstance(value, str) else json.dumps(value)
