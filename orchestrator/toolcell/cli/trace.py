"""The command that draws a job's trace in the terminal."""

from typing import TYPE_CHECKING

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import JobId, Json

if TYPE_CHECKING:
    from toolcell.client.blocking import Client, Job
    from toolcell.timeline.entries import Entry


def trace(job_id: JobId, json: Json = False) -> None:
    """Draw where a job's time went, and link to its trace. The job may still be running.

    \b
    Example:
      toolcell trace 5f0c9a1e7b2d4c6a8e10
    """
    from rich.console import Console

    from toolcell.trace.waterfall import waterfall

    with open_client() as client:
        job = client.job(job_id)
        spans, entries = job.spans(), _entries(client, job)
        url, absent = job.trace_link()
    if json:
        console.show_json(
            {"job_id": job.id, "trace_id": job.trace_id, "url": url, "absent": absent, "spans": spans}
        )
        return
    screen = Console()
    for line in waterfall(spans, screen.width, entries):
        screen.print(line, soft_wrap=True)
    console.show(f"\n{absent.detail}" if absent else f"\nIn Jaeger: {url}")


def _entries(client: "Client", job: "Job") -> "list[Entry]":
    """The job's timeline, then its sub-agents'. Both list a sub-agent's requests, and the later one wins."""
    from toolcell.timeline.timeline import Timeline
    from toolcell_proto.events import AgentStarted
    from toolcell_runtime.ledger.connection import run_now
    from toolcell_runtime.ledger.progress import read_progress

    events, timeline = job.history(), Timeline(job.id)
    for event in events:
        timeline.add(event)
    entries = timeline.entries(run_now(read_progress(job.inner.services.ledger, job.id)).work)
    for event in events:
        if isinstance(event, AgentStarted):
            entries += _entries(client, client.job(event.job_id))
    return entries
