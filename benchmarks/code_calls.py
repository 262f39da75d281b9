"""What a call from code costs beside a direct call, and what it saves in a model's requests and tokens.

An argument sets the number of records, which is 200 by default.
"""

import json
import statistics
import sys
import time
from collections.abc import Iterator

from benchmarks.machine import ADD, add, running_stack, write_tools
from benchmarks.report import ms, print_table, seconds_for
from tests.support.providers import ProviderServer, Say
from tests.support.stack import Stack
from toolcell import Agent, ScriptedModel, code_tools

TARGET = 1.5
PAUSE_SECONDS = 0.02  # For the sandbox to clean up, as between the calls of the other benchmarks.
BYTES_PER_TOKEN = 4

ORDERS = '''
from toolcell import tool

@tool
def get_order(number: int) -> dict:
    """Look up an order."""
    lines = [{"sku": f"SKU-{number * 7 + n}", "count": n, "price": 4.5 * n} for n in (1, 2, 3)]
    return {"number": number, "customer": f"Customer {number}", "is_late": number % 10 == 0, "lines": lines}
'''
TIMING = """
import json, time
samples = []
for _ in range({count}):
    time.sleep({pause})
    start = time.perf_counter()
    assert add(15, 27) == 42
    samples.append(time.perf_counter() - start)
print(json.dumps(samples))
"""


def latency(stack: Stack, count: int) -> Iterator[tuple[str, ...]]:
    client = stack.client()
    tools = client.load(write_tools(stack, ADD))
    with client.session(calls=[tools]) as session:
        for rhythm, pause in (("spaced", PAUSE_SECONDS), ("back to back", 0)):
            code = TIMING.format(count=count, pause=pause)
            model = ScriptedModel(("run_python", {"code": code}), "{{result.stdout}}")
            agent = Agent(model, tools=[session.tools])
            direct, in_session, in_job = [], [], []
            for _ in range(4):
                for _ in range(count):
                    time.sleep(pause)
                    direct.append(seconds_for(lambda: add(tools)))
                in_session += json.loads(session.run_python(code).output["stdout"])
                in_job += json.loads(client.submit(agent, "Time it.").result().text)
            baseline = statistics.median(direct[count:])  # The first round warms up.
            for place, samples in (("a session", in_session), ("a job", in_job)):
                ratio = (seconds := statistics.median(samples[count:])) / baseline
                verdict = f"{TARGET:g}x, {'met' if ratio <= TARGET else 'missed'}"
                yield f"In {place}, {rhythm}", ms(seconds), ms(baseline), f"{ratio:.2f}x", verdict


def task(stack: Stack, provider: ProviderServer, records: int) -> Iterator[tuple[str, ...]]:
    """Counts the late orders. The model's replies are scripted, and its requests are the real ones."""
    client = stack.client()
    tools = client.load(write_tools(stack, ORDERS))
    lookups = [("get_order", {"number": number}) for number in range(1, records + 1)]
    code = f"print(sum(get_order(n)['is_late'] for n in range(1, {records + 1})))"
    ways = {
        "The model calls the tool, once in each reply": (tools, [[each] for each in lookups]),
        "The model makes all the calls in one reply": (tools, [lookups]),
        "The model's code calls the tool": (code_tools(calls=[tools]), [[("run_python", {"code": code})]]),
    }
    for way, (offered, replies) in ways.items():
        provider.expect(*(Say(calls=calls) for calls in replies), Say(f"{records // 10} are late."))
        agent = Agent("anthropic:claude-sonnet-4-6", tools=[offered], max_steps=records + 1)
        job = client.submit(agent, f"How many of the orders 1 to {records} are late?")
        assert job.result().ok
        results = [each for each in job.history() if each.type == "tool_result" and each.name == "get_order"]
        assert [each.result.ok for each in results] == [True] * records
        read = sum(len(request.text.encode()) for request in provider.requests) // BYTES_PER_TOKEN
        written = len(json.dumps(replies).encode()) // BYTES_PER_TOKEN
        yield way, f"{len(provider.requests):,}", f"{read:,}", f"{written:,}"


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 200
    with ProviderServer() as server, running_stack(server.env) as shared:
        print_table(("A call from code", "Takes", "A direct call", "Ratio", "Target"), latency(shared, size))
        print_table(
            (f"A task over {size} records", "Requests", "Input tokens", "Output tokens"),
            task(shared, server, size),
        )
    print(f"Tokens are estimated, as one for every {BYTES_PER_TOKEN} bytes of JSON.")
