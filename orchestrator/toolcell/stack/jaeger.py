"""The Jaeger of `toolcell up`: its image if the engine has it, or else its program. Nothing is fetched."""

import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from importlib.metadata import entry_points

from toolcell.stack.processes import ChildProgram, docker_run, free_port
from toolcell_runtime.settings import Settings

PROGRAM = "jaeger-all-in-one"

_UI_PORT = 16686
_OTLP_PORT = 4318
_MAX_TRACES = 20_000  # They are kept in memory.
_START_SECONDS = 60
_OWN_COLLECTOR = (
    "OTEL_SDK_DISABLED",
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)


@dataclass(frozen=True)
class Jaeger:
    url: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    """The variables that send a role's traces to it."""
    why_absent: str | None = None
    """Why none was started."""


def start_jaeger(settings: Settings, held: ExitStack) -> Jaeger:
    if variable := next(filter(os.environ.get, _OWN_COLLECTOR), None):
        return Jaeger(why_absent=f"{variable} says where traces go.")
    ui_port = free_port(_UI_PORT)
    if not (plan := jaeger_command(settings.jaeger_image, ui_port, free_port())):
        remedy = f"`docker pull {settings.jaeger_image}`"
        if shutil.which(PROGRAM):
            remedy = f"`pip install opentelemetry-exporter-zipkin-json` to use your {PROGRAM}, or {remedy}"
        return Jaeger(why_absent=f"Run {remedy}, then `toolcell down` and `up`.")
    command, env = plan
    log = settings.folder("logs") / "jaeger.log"
    server = ChildProgram(command, log)
    held.callback(server.stop)
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(ui_port):
        if server.process.poll() is not None or time.monotonic() > deadline:
            return Jaeger(why_absent=f"It did not start. See {log}.")
        time.sleep(0.02)
    return Jaeger(f"http://127.0.0.1:{ui_port}", env)


def jaeger_command(image: str, ui_port: int, intake_port: int) -> tuple[list[str], dict[str, str]] | None:
    """How to run a Jaeger that listens on loopback alone, and the variables that send traces to it."""
    inspect = ["docker", "image", "inspect", image]
    if shutil.which("docker") and subprocess.run(inspect, capture_output=True).returncode == 0:
        return [*docker_run({_UI_PORT: ui_port, _OTLP_PORT: intake_port}), image], {
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{intake_port}/v1/traces",
        }
    # Every release of Jaeger 1 takes Zipkin's format, and only the late ones take OTLP.
    program = shutil.which(PROGRAM)
    if program and entry_points(group="opentelemetry_traces_exporter", name="zipkin_json"):
        return _program_command(program, ui_port, intake_port), {
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{intake_port}/api/v2/spans",
        }
    return None


def _program_command(program: str, ui_port: int, zipkin_port: int) -> list[str]:
    """Jaeger has about ten listeners, which differ by release and default to every interface."""
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    listeners = re.findall(r"^\s+--((?!reporter\.)\S+host-port) ", usage, re.MULTILINE)
    # Its parts reach each other over gRPC, so those ports must be known beforehand.
    ports = {listener: free_port() if "grpc" in listener else 0 for listener in listeners}
    ports |= {"query.http-server.host-port": ui_port, "collector.zipkin.host-port": zipkin_port}
    flags = [f"--{listener}=127.0.0.1:{port}" for listener, port in ports.items()]
    return [program, f"--memory.max-traces={_MAX_TRACES}", *flags]


def _answers(port: int) -> bool:
    with (
        suppress(OSError, HTTPException),
        closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection,
    ):
        connection.request("GET", "/")
        return connection.getresponse().status == 200
    return False
