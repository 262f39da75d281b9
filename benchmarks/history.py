"""The orchestrator's own time per step, as a job's history grows.

A step is timed at a loopback provider, from its reply to the arrival of the next request. That covers
reading the reply, recording it, queueing the next step, reading the history back and building the request
in the provider's SDK. The model calls a tool that does not exist, so no worker's time is in it.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.machine import running_stack
from benchmarks.report import ms, print_table
from tests.support.providers import MODELS, ProviderServer, Say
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


def measure(models: Sequence[str], depths: Sequence[int]) -> dict[tuple[str, int], tuple[float, int]]:
    """For each provider and depth, a step's median seconds and the bytes of its request."""
    samples = defaultdict(list)
    with ProviderServer() as provider, running_stack(provider.env, workers=0) as stack:
        client = stack.client()
        for depth in depths:
            history = client.submit(Agent(ScriptedModel(CALL), max_steps=depth - 1), "Take notes.")
            history.result()
            for model in list(models) * SAMPLES:
                samples[model.partition(":")[0], depth].append(time_step(client, provider, model, history))
    return {case: statistics.median_low(steps) for case, steps in samples.items()}


def main() -> None:
    steps, rows = measure(MODELS, DEPTHS), []
    for (name, depth), (seconds, size) in sorted(steps.items()):
        first_seconds, first_size = steps[name, DEPTHS[0]]
        growth = f"{seconds / first_seconds:.1f}x", f"{size / first_size:.1f}x"
        rows.append((name, depth, ms(seconds), f"{size / 1000:.1f} kB", *growth))
    print_table(("Provider", "Steps of history", "Time a step", "Request", "Time grew", "Request grew"), rows)


if __name__ == "__main__":
    main()
