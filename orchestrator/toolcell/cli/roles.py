"""Commands that run the long-lived roles, and check on them."""

import signal
import socket
import sys
from typing import Annotated

from typer import Exit, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json

Concurrency = Annotated[
    int | None, Option(min=1, max=1024, metavar="N", help="How much work it runs at once.")
]
JsonLogs = Annotated[bool, Option("--json", help="Log JSON, as happens anyway away from a terminal.")]
ProbePort = Annotated[
    int | None, Option(min=1, max=65535, metavar="P", help="Serve /live, /ready and /queues over HTTP.")
]
ProbeHost = Annotated[str, Option(metavar="ADDRESS", help="For --probe-port. No token is asked for.")]


def worker(
    concurrency: Concurrency = None,
    queues: Annotated[
        str, Option(metavar="A,B", help="Of plain, secrets, network and network-secrets. The default is all.")
    ] = "",
    probe_port: ProbePort = None,
    probe_host: ProbeHost = "127.0.0.1",
    json: JsonLogs = False,
) -> None:
    """Run tool calls in sandboxes. SIGTERM lets running calls finish first.

    \b
    Example:
      TOOLCELL_REDIS_URL=redis://:PASSWORD@HOST:6379 toolcell worker --concurrency 8
    """
    names = tuple(name.strip() for name in queues.split(",") if name.strip())
    _run_role("worker", concurrency, names, (probe_host, probe_port) if probe_port else None, json)


def orchestrator(
    concurrency: Concurrency = None,
    probe_port: ProbePort = None,
    probe_host: ProbeHost = "127.0.0.1",
    json: JsonLogs = False,
) -> None:
    """Run the model loop of queued jobs. It needs the providers' keys, and no Docker.

    \b
    Example:
      TOOLCELL_REDIS_URL=redis://:PASSWORD@HOST:6379 toolcell orchestrator
    """
    _run_role("orchestrator", concurrency, (), (probe_host, probe_port) if probe_port else None, json)


def health(
    timeout: Annotated[float, Option(min=0.1, max=15, metavar="SECONDS", help="How long to wait.")] = 5,
    json: Json = False,
) -> None:
    """Check that this host's roles take tasks from their queues. Exits with 1 if not.

    \b
    Example:
      toolcell health
    """
    from toolcell_runtime.ledger.connection import identify, run_now
    from toolcell_runtime.local_roles import list_local_roles

    with open_client() as client:
        services = client.services
        local = {role.id for role in client.status().roles if role.host == socket.gethostname()}
        local.update(list_local_roles(services.settings, identify(services.stack.redis_url)))
        answered = {id: run_now(services.ledger.ping(id, timeout)) for id in sorted(local)}
    healthy = bool(answered) and all(answered.values())
    lines = [f"{id}: {'healthy' if ok else 'not taking tasks'}" for id, ok in answered.items()]
    text = "\n".join(lines) or "No worker or orchestrator is running on this host."
    console.show_either(json, {"ok": healthy, "roles": answered}, text)
    raise Exit(0 if healthy else 1)


def _run_role(
    name: str, concurrency: int | None, queues: tuple[str, ...], probes: tuple[str, int] | None, json: bool
) -> None:
    # Until the role has a handler of its own. A container's first process ignores a signal that has none.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from toolcell.stack.launch import run_role
    from toolcell_runtime.role import RoleOptions
    from toolcell_runtime.settings import load_settings

    run_role(name, load_settings(), RoleOptions(concurrency, queues, json_logs=json, probe_address=probes))
