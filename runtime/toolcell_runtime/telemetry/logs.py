"""A role's log: JSON lines for a program, plain lines for a terminal, and the job and trace in both."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from json import dumps

from toolcell_runtime.terminal import escape_controls

REPEAT_SECONDS = 600

_ids: ContextVar[dict[str, str | None] | None] = ContextVar("toolcell_log_ids", default=None)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)[^\s/]+@|([?&]\w{0,16}password=)[^\s&]+")


@contextmanager
def log_context(**ids: str | None) -> Iterator[None]:
    """Add `job_id`, `trace_id` or the like to whatever this thread logs, in any library."""
    token = _ids.set((_ids.get() or {}) | ids)
    try:
        yield
    finally:
        _ids.reset(token)


def configure_logging(role: str, json: bool = False) -> None:
    """With `json`, a terminal gets JSON lines too."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _TerminalFormatter(role) if sys.stderr.isatty() and not json else _JsonFormatter(role)
    )
    handler.addFilter(_ExporterRepeats())
    # Libraries log only warnings and errors: at INFO, Celery alone writes two lines a call.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    level = logging.getLevelNamesMapping().get(os.environ.get("OTEL_LOG_LEVEL", "").upper(), logging.INFO)
    for package in ("toolcell", "toolcell_runtime", "toolcell_workers"):
        logging.getLogger(package).setLevel(level)


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
            **(_ids.get() or {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return {key: _hide_passwords(value) for key, value in fields.items() if value is not None}

    def format(self, record: logging.LogRecord) -> str:
        return dumps(self.fields(record))


class _TerminalFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        ids = "".join(f"  {key}={value}" for key, value in fields.items() if key.endswith("_id"))
        line = f"{self.formatTime(record, '%H:%M:%S')} {fields['level']:<7} {fields['message']}{ids}"
        if "exception" in fields:
            line += f"\n{fields['exception']}"
        # Indented, so that text from a tool cannot pass for an entry of its own.
        return escape_controls(line).replace("\n", "\n    ")


class _ExporterRepeats(logging.Filter):
    """Drops an exporter's repeated messages. With its collector down, it logs several a second."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry."):
            return True
        source, now = (record.name, record.lineno), time.monotonic()
        if now < self._quiet_until.get(source, 0):
            return False
        self._quiet_until[source] = now + REPEAT_SECONDS
        return True


def _hide_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", text)
