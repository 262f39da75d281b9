"""`toolcell serve` as a process."""

import json
import os
import subprocess
import sys

import httpx2

TOKENS = {"bakery": "bakery-token-for-tests", "florist": "florist-token-for-tests"}


class Server:
    def __init__(self, stack, tokens=TOKENS, port=0, options=()):
        variables = {f"TOOLCELL_API_TOKENS__{tenant.upper()}": token for tenant, token in tokens.items()}
        self.log = stack.folder / f"server-{os.urandom(4).hex()}.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "toolcell", "serve", "--port", str(port), "--json", *options],
                env={**os.environ, **stack.env, **variables},
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.announcement = json.loads(self.process.stdout.readline() or "{}")
        assert "url" in self.announcement, self.log.read_text()
        self.url = self.announcement["url"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def http(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)


def read_events(response):
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))
