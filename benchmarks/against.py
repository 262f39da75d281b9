"""This checkout against another, in alternating rounds: scripts/benchmark against PATH

The other checkout needs its own .venv. Each side runs this same file, on a stack of its own.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.machine import ADD, add, running_stack, write_tools
from benchmarks.report import print_table, seconds_for
from toolcell import Agent, ScriptedModel, code_tools

LARGE = "10 MB of arguments and of result, ms"
REDIS = "Redis's CPU for a call, with 32 callers, ms"
WORKS = ("A warm call, ms", "Calls a second", "A shell `echo`, ms", "A job of one call, ms", LARGE, REDIS)
TOOLS = f"""{ADD}
@tool
def echo(text: str) -> str:
    return text
"""


def median_ms(call, count=20):
    return 1000 * statistics.median(time.sleep(0.02) or seconds_for(call) for _ in range(count))


def count_calls(call, callers, seconds):
    def call_until(end):
        return sum(1 for _ in iter(lambda: time.monotonic() < end and call(), False))

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(call_until, [time.monotonic() + seconds] * callers))


def rate(call):
    start = time.monotonic()
    return count_calls(call, callers=4, seconds=0.7) / (time.monotonic() - start)


def redis_ms(stack, call):
    def cpu_seconds():
        used = stack.redis.connection.info("cpu")
        return used["used_cpu_user"] + used["used_cpu_sys"]

    before, count = cpu_seconds(), count_calls(call, callers=32, seconds=2)
    return 1000 * (cpu_seconds() - before) / count


def measure_on_request():
    with running_stack() as stack:
        client = stack.client()
        tools, code = client.load(write_tools(stack, TOOLS)), client.load_bundle(*code_tools().pack())
        agent = Agent(ScriptedModel(("add", {"a": 15, "b": 27}), "{{result}}"), tools=[tools])
        text = '\nHe said "é", twice.' * 500_000

        def shell():
            assert code.call("run_shell", {"command": "echo 1"}).output["stdout"] == "1\n"

        def job():
            assert client.submit(agent, "Add.").result().text == "42"

        def large():
            assert tools.call("echo", {"text": text}).output == text

        call = partial(add, tools)
        measures = (
            lambda: median_ms(call),
            lambda: rate(call),
            lambda: median_ms(shell),
            lambda: median_ms(job),
            lambda: median_ms(large, count=3),
            lambda: redis_ms(stack, call),
        )
        for line in sys.stdin:
            print(measures[int(line)](), flush=True)


def start(checkout):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen([checkout / ".venv/bin/python", "-P", __file__], cwd=checkout, env=env, **pipes)


def compare(other, works, rounds):
    """For each work, its figures in this checkout and in the other."""
    samples = defaultdict(list)
    with (
        start(Path(__file__).parents[1]) as ours,
        start(other) as theirs,
    ):
        for round in range(-2, rounds):  # The first two only warm up.
            for work in works:
                for side in (ours, theirs) if round % 2 else (theirs, ours):
                    print(WORKS.index(work), file=side.stdin)
                    samples[work, side].append(float(side.stdout.readline()))
    return {work: (samples[work, ours][2:], samples[work, theirs][2:]) for work in works}


def main(other):
    rows = []
    for work, (here, there) in compare(other, WORKS, rounds=20).items():
        ratio = statistics.median(one / two for one, two in zip(here, there, strict=True))
        rows.append(
            (work, f"{statistics.median(here):.2f}", f"{statistics.median(there):.2f}", f"{ratio:.3f}x")
        )
    print_table(("Work", "This checkout", "The other", "Median ratio"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if sys.argv[1:] else measure_on_request()
