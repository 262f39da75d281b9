"""How long the page's lists take to answer, with few jobs and with many.

Run `python -m benchmarks.listing [JOBS]`.

The jobs are in one group, and half of them failed. They are written through the ledger's own operations,
with no model. Each size has a Redis and a `toolcell serve` of its own, and requests go over HTTP.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import httpx2

from benchmarks.report import ms, print_table, seconds_for
from tests.support.ledger import HandLedger
from tests.support.server import Server
from tests.support.stack import Stack
from toolcell_proto.events import Finished, StepFinished
from toolcell_proto.jobs import FinishReason, JobResult

FEW, MANY = 100, 100_000
SAMPLES = 41
GROUP = "batch"


def fill(stack: Stack, count: int) -> str:
    """Returns the id of a job in the middle of the list."""
    with closing(HandLedger(stack.redis)) as ledger:
        orchestrator, middle = ledger.orchestrator(), ""
        for number in range(count):
            id = ledger.submit_job(prompt=f"Summarise invoice {number}.", group=GROUP)
            [step] = orchestrator.take()
            result = JobResult(finish_reason=FinishReason.ERROR if number % 2 else FinishReason.STOP)
            step.begin_request(1)
            step.commit([StepFinished(step=1), Finished(result=result)], [], [])
            step.release()
            orchestrator.leases.clear()
            if number % 1000 == 0:
                orchestrator.beat()
            middle = id if number == count * 3 // 5 else middle
    return middle


def requests(middle: str) -> dict[str, list[str]]:
    return {
        "The list": ["search"],
        "The list, from its middle": [f"search?before={middle}"],
        "A group's page": [f"groups/{GROUP}", f"search?group={GROUP}"],
        "A group's failures": [f"groups/{GROUP}", f"search?group={GROUP}&status=failed"],
        "A search that fills its page": ["search?q=invoice"],
        "A search that finds nothing": ["search?q=receipt"],
    }


def fetch(http: httpx2.Client, paths: list[str]) -> None:
    for path in paths:
        http.get(f"/v1/{path}").raise_for_status()


@contextmanager
def serving(count: int) -> Iterator[dict[str, Callable[[], None]]]:
    token, env = "token-for-the-benchmark", {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
    options = {"workers": 0, "orchestrators": 0, "redis_options": ("--appendonly", "no")}
    with tempfile.TemporaryDirectory() as folder, closing(Stack(Path(folder), env, **options)) as stack:
        middle = fill(stack, count)
        with Server(stack, {"default": token}) as server, server.http(token) as http:
            counts = http.get("/v1/search").json()["counts"]
            assert counts["succeeded"] + counts["failed"] == count, counts
            yield {name: partial(fetch, http, paths) for name, paths in requests(middle).items()}


def main() -> None:
    count, rows = int(sys.argv[1]) if sys.argv[1:] else MANY, []
    with serving(count) as large, serving(FEW) as small:
        for name in small:  # They take turns, so that a slow moment of the machine hits both.
            pairs = [(seconds_for(small[name]), seconds_for(large[name])) for _ in range(SAMPLES)]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            rows.append((name, ms(few), ms(many), f"{many / few:.2f}x"))
    print_table(("Median", f"{FEW:,} jobs", f"{count:,} jobs", "Grew"), rows)


if __name__ == "__main__":
    main()
