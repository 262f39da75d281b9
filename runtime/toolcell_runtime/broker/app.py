"""toolcell's Celery app, on the ledger's own Redis."""

import os
import time
from typing import Any, NoReturn
from urllib.parse import quote

from celery import Celery
from celery.events import EventReceiver

from toolcell_proto.errors import ToolcellError
from toolcell_runtime.broker.transport import connection_type
from toolcell_runtime.ledger.connection import BlockingConnection, identify
from toolcell_runtime.ledger.endpoint import Endpoint
from toolcell_runtime.ledger.script import key
from toolcell_runtime.ledger.sentinel import watch

_ASK_SECONDS = 2
RECONNECT_SECONDS = 0.5


class AskingReceiver(EventReceiver):  # type: ignore[misc]
    """Roles send no task events until asked. Flower asks by itself; this makes `celery events` ask too."""

    _asked_at = 0.0

    def on_iteration(self) -> None:
        if time.monotonic() - self._asked_at > _ASK_SECONDS:  # Again and again, for roles that start later.
            self._asked_at = time.monotonic()
            self.app.control.enable_events()


def create_monitoring_app(redis_url: str) -> Celery:
    """For Celery's commands and Flower."""

    def refuse_to_work(*_: Any, **__: Any) -> NoReturn:
        raise SystemExit("`celery worker` would be given no calls. Start one with `toolcell worker`.")

    try:  # Or Celery would show a traceback, or try for ever.
        identify(redis_url)
        BlockingConnection(redis_url, waits_for_replicas=False).execute(("PUBLISH", key("probe"), ""))
    except ToolcellError as error:
        raise SystemExit(str(error)) from None
    app = create_app(redis_url)
    app.events.Receiver = app.subclass_with_self(AskingReceiver)
    app.Worker = refuse_to_work
    return app


def create_app(redis_url: str) -> Celery:
    # These are meant for the user's own Celery app, as is the fix-up that would set up their Django project.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    app = Celery("toolcell", fixups=[])
    endpoint = Endpoint(redis_url)
    app.conf.update(
        broker_url=_broker_url(endpoint),
        broker_use_ssl={"ssl_cert_reqs": "required"} if endpoint.has_tls else None,  # Or kombu would warn.
        broker_transport_options={
            "global_keyprefix": key(""),  # Apart from any other Celery app on this Redis.
            "ack_emulation": False,  # The ledger's leases decide what runs again, not a visibility timeout.
            "priority_steps": [0],
            "health_check_interval": 10,  # How long a silent connection is trusted.
            **dict.fromkeys(("interval_start", "interval_max"), RECONNECT_SECONDS),
        },
        task_ignore_result=True,
        accept_content=["json"],
    )
    app.amqp.Connection = connection_type(endpoint)
    return app


def _broker_url(endpoint: Endpoint) -> str:
    """Only for Celery's messages, and for Flower, which connects by itself to measure queues."""
    options = endpoint.options
    user, password = (quote(options.get(name, ""), safe="") for name in ("username", "password"))
    host, port = (
        watch(endpoint.service).primary()
        if endpoint.service
        else (options.get("host", "localhost"), options.get("port", 6379))
    )
    host = f"[{host}]" if ":" in host else host
    scheme = "rediss" if endpoint.has_tls else "redis"
    return f"{scheme}://{user}:{password}@{host}:{port}/{options.get('db', 0)}"
