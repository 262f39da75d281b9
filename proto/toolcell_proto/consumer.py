"""The Celery worker inside a role. It reads the role's own queue, which only the ledger writes."""

import logging
import os
import ssl
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from celery import Celery
from celery.app.trace import setup_worker_optimizations
from kombu.transport.redis import Channel
from redis.connection import parse_url

from toolcell_proto.errors import UnavailableError
from toolcell_proto.ledger.script import key


def start_consumer(
    redis_url: str, role_id: str, tasks: Mapping[str, Callable[[Any], None]], threads: int
) -> threading.Thread:
    """Return once the worker is reading its queue."""
    # Celery logs two lines for each task, and formats its arguments and result to do so.
    logging.getLogger("celery").setLevel(logging.WARNING)
    # These are meant for the user's own Celery app, as is the fix-up that would set up their Django project.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    # After a broken connection kombu would queue a running call again, or else dump it into a file in /tmp.
    Channel.do_restore = False
    app = Celery("toolcell", fixups=[])
    app.conf.update(
        broker_url=_broker_url(redis_url),
        broker_use_ssl=_tls_options(redis_url),
        broker_connection_max_retries=None,
        broker_transport_options={
            "ack_emulation": False,  # The ledger's leases decide what runs again, not a visibility timeout.
            "priority_steps": [0],
            "socket_keepalive": True,
            "socket_timeout": 20,
            "socket_connect_timeout": 5,
        },
        task_default_queue=key("inbox", role_id),
        task_ignore_result=True,
        accept_content=["json"],
        worker_prefetch_multiplier=0,  # The ledger never sends more than the role has slots for.
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
    )
    for name, function in tasks.items():
        app.task(name=f"toolcell.{name}", typing=False, shared=False)(_as_task(function))
    setup_worker_optimizations(app, role_id)

    ready = threading.Event()
    worker = app.WorkController(
        hostname=role_id,
        pool_cls="threads",
        concurrency=threads,
        ready_callback=lambda _: ready.set(),
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    thread = threading.Thread(target=worker.start, name="celery", daemon=True)
    thread.start()
    while not ready.wait(0.1):
        if not thread.is_alive():
            raise UnavailableError("Celery's consumer did not start; the log above says why.")
    return thread


def _as_task(function: Callable[[Any], None]) -> Callable[[Any], None]:
    def task(argument: Any) -> None:
        function(argument)

    return task


def _broker_url(redis_url: str) -> str:
    """The same server as redis-py finds. Celery reads no `?db=` or `?password=`, and splits a URL at `;`."""
    options, parts = parse_url(redis_url), urlsplit(redis_url)  # type: ignore[no-untyped-call]
    user, password = (quote(options.get(name, ""), safe="") for name in ("username", "password"))
    return f"{parts.scheme}://{user}:{password}@{parts.netloc.rpartition('@')[2]}/{options.get('db', 0)}"


def _tls_options(redis_url: str) -> dict[str, Any] | None:
    """The URL's TLS options as redis-py reads them. Left alone, Celery would not verify the server."""
    if not redis_url.startswith("rediss://"):
        return None
    options = parse_url(redis_url)  # type: ignore[no-untyped-call]
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {k: v for k, v in options.items() if k.startswith("ssl_")}
