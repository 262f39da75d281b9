"""The orchestrator's own time per step, as a job's history grows.

A step is timed at a loopback provider, from its reply to the arrival of the next request. That covers
reading the reply, recording it, queueing the next step, reading the history back and building the request
in the provider's SDK. The model calls a tool that does not exist, so no worker's time is in it.
"""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.report import ms, print_table
from tests.support.providers import MODELS, ProviderServer, Say
from tests.support.stack import Stack
from toolcell import Agent, Client, Job, ScriptedModel

DEPTHS = (2, 20, 200)
SAMPLES = 9
CALL = ("note", {"text": "A line of the kind that a model might pass to a tool. " * 10})


def time_step(client: Client, provider: ProviderServer, model: str, history: Job) -> tuple[float, int]:
    """The seconds that one step took, and the bytes of its request."""
    replied_at = []

    def call(_: object) -> Say:
        replied_at.append(time.monotonic())
        return Say(calls=[CALL])

    provider.expect(call, Say("Done."))
    result = client.submit(Agent(model), "Go on.", after=history).result()
    assert result.ok, result.error
    request = provider.requests[1]
    return request.at - replied_at[0], int(request.headers["content-length"])


def measure(client: Client, provider: ProviderServer) -> list[tuple[object, ...]]:
    histories = {}
    for depth in DEPTHS:
        histories[depth] = client.submit(Agent(ScriptedModel(CALL), max_steps=depth - 1), "Take notes.")
        histories[depth].result()
    rows = []
    for model in MODELS:
        first = None
        for depth, history in histories.items():
            samples = [time_step(client, provider, model, history) for _ in range(SAMPLES)]
            seconds, size = statistics.median(seconds for seconds, _ in samples), samples[0][1]
            first = first or (seconds, size)
            growth = f"{seconds / first[0]:.1f}x", f"{size / first[1]:.1f}x"
            rows.append((model.partition(":")[0], depth, ms(seconds), f"{size / 1000:.1f} kB", *growth))
    return rows


def main() -> None:
    quiet = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProviderServer() as provider,
        closing(Stack(Path(folder), env=provider.env | quiet, workers=0)) as stack,
    ):
        rows = measure(stack.client(), provider)
    print_table(("Provider", "Steps of history", "Time a step", "Request", "Time grew", "Request grew"), rows)


if __name__ == "__main__":
    main()
