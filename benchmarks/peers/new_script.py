"""From starting a new Python program to its first result. Each has its image, and nothing running."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import ADD, NO_TELEMETRY
from benchmarks.peers.contenders import IMAGE, NETWORK, SweRex

OURS = """
from toolcell import Client

with Client() as client:
    print(client.load("tools.py").call("add", {"a": 15, "b": 27}).output, flush=True)
"""
THEIRS = f"""
import asyncio, logging
from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import Command

async def main():
    silent = logging.Logger("swerex", logging.CRITICAL)
    options = ["--network={NETWORK}"]
    deployment = DockerDeployment(image={IMAGE!r}, pull="never", docker_args=options, logger=silent)
    await deployment.start()
    response = await deployment.runtime.execute(Command(command=["python3", "-c", "print(15 + 27)"]))
    print(response.stdout.strip(), flush=True)
    await deployment.stop()

asyncio.run(main())
"""


def first_results_of_scripts(rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {"toolcell": [], SweRex.name: []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tools.py").write_text(ADD)
        env = os.environ | NO_TELEMETRY | {"TOOLCELL_HOME": f"{folder}/home"}
        for _ in range(rounds + 1):
            for name, program in zip(samples, (OURS, THEIRS), strict=True):
                time.sleep(2)  # For the last program's containers to be removed.
                start, command = time.perf_counter(), [sys.executable, "-c", program]
                with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE) as script:
                    assert script.stdout.readline() == b"42\n", name
                    samples[name].append(time.perf_counter() - start)
    return {name: seconds[1:] for name, seconds in samples.items()}
