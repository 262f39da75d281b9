"""Where a warm call's time goes, from its own spans."""

import itertools
import statistics
import time

from benchmarks.machine import ADD, running_stack, write_tools
from benchmarks.report import print_table
from tests.support.otlp import otlp_receiver
from tests.support.stack import eventually

CALLS = 400
PARTS = (
    "The client builds the call and sends it",
    "Redis records it, syncs, and Celery starts the task",
    "The worker checks policy and takes a sandbox",
    "Through Docker to the supervisor and the child, and back",
    "The result goes to Redis, which syncs and wakes the client",
)

if __name__ == "__main__":
    with otlp_receiver() as receiver:
        env = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        with running_stack(env, orchestrators=0) as stack:
            tools, ends = stack.client().load(write_tools(stack, ADD)), {}
            for _ in range(CALLS):
                time.sleep(0.02)
                start_ns = time.time_ns()
                result = tools.call("add", {"a": 15, "b": 27})
                ends[result.trace_id] = start_ns, time.time_ns()
            eventually(lambda: receiver.spans[-1].trace_id.hex() == result.trace_id)

    spans = {(span.trace_id.hex(), span.name): span for span in receiver.spans}
    calls = []
    for trace_id, (start_ns, end_ns) in ends.items():
        wait, sandbox = spans[trace_id, "queue wait"], spans[trace_id, "sandbox"]
        inner = [
            time for span in (wait, sandbox) for time in (span.start_time_unix_nano, span.end_time_unix_nano)
        ]
        parts = [later - earlier for earlier, later in itertools.pairwise([start_ns, *inner, end_ns])]
        calls.append([*parts, end_ns - start_ns])
    medians = (f"{statistics.median(part) / 1e6:.2f} ms" for part in zip(*calls, strict=True))
    print_table(("Part of a warm call", "Median"), zip((*PARTS, "The whole call"), medians, strict=True))
