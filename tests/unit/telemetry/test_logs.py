import json
import os
import pty
import subprocess
import sys
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell_runtime.terminal import escape_controls

PROGRAM = r"""
import logging
from toolcell_runtime.telemetry import configure_logging, log_context

configure_logging("worker")
log = logging.getLogger("toolcell_workers.tasks")
with log_context(job_id="j1", trace_id="t1"):
    log.info("Tool said %s", "\x1b[2J\nforged entry")
try:
    raise OSError("redis://:hun@ter2@cache:6379/0 and unix:///r.sock?password=hunter2&sentinel_password=hunter2")
except OSError:
    logging.getLogger("kombu").exception("Lost redis://user:hunter2@cache/0")
logging.getLogger("celery").info("Task received")
for _ in range(3):
    logging.getLogger("opentelemetry.exporter").error("Failed to export")
"""


def test_a_program_gets_json_lines_with_ids_and_no_password():
    written = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    said, lost, exporter = map(json.loads, written.splitlines())

    assert said.items() >= {"level": "info", "role": "worker", "job_id": "j1", "trace_id": "t1"}.items()
    assert "job_id" not in lost
    assert lost["message"] == "Lost redis://user:***@cache/0"
    assert "OSError: redis://:***@cache:6379/0" in lost["exception"]
    assert "ter2" not in written
    assert exporter["message"] == "Failed to export"


def test_a_terminal_gets_plain_lines_that_a_tool_cannot_forge():
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", PROGRAM], stderr=terminal)
    written = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)

    assert "info    Tool said \\x1b[2J\r\n    forged entry  job_id=j1  trace_id=t1" in written
    assert "\x1b" not in written
    assert "ter2" not in written


@settings(derandomize=True)
@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(exclude_categories=())))
def test_inert_text_holds_nothing_that_a_terminal_obeys(text):
    shown = escape_controls(text)
    assert all(
        unicodedata.category(character) not in ("Cc", "Cs") or character in "\n\t" for character in shown
    )
    assert escape_controls(shown) == shown
