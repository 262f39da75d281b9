"""A real Redis with real workers and orchestrators, each a process that a test can kill."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time

import redis

from tests.support.components import free_port, missing
from toolcell import Client
from toolcell_runtime.settings import Settings


def eventually(check, seconds=60, every=0.02):
    """The first truthy value of `check()`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"Still not so after {seconds} s."
        time.sleep(every)
    return value


def run_cli(*arguments, env=None, input=None, cwd=None, timeout=120):
    """Run `toolcell`, with `env` on top of ours and no terminal."""
    return subprocess.run(
        [sys.executable, "-m", "toolcell", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        input=input or "",
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Tls:
    """A certificate for 127.0.0.1 that is its own authority."""

    def __init__(self, folder):
        self.certificate, self._key = folder / "redis.crt", folder / "redis.key"
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
        )
        command = [*request.split(), "-keyout", self._key, "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True)

    def server_options(self, port):
        return [
            *("--port", "0", "--tls-port", str(port), "--tls-auth-clients", "no", "--tls-replication", "yes"),
            *("--tls-cert-file", self.certificate, "--tls-ca-cert-file", self.certificate),
            *("--tls-key-file", self._key),
        ]


class RedisServer:
    def __init__(self, folder, *options, password=None, config=None, tls=None):
        if not (program := shutil.which("redis-server")):
            missing("redis-server is not on the path.")
        self.port, self.password = free_port(), password or secrets.token_hex(8)
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self._command = [
            *([program, config] if config else [program]),
            *("--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password),
            *("--dir", str(folder), "--save", "", "--appendonly", "yes", "--appendfsync", "always", *options),
        ]
        if tls:
            self._command += tls.server_options(self.port)
            self.url = f"{self.url.replace('redis', 'rediss', 1)}?ssl_ca_certs={tls.certificate}"
        self.connection = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def _answers(self):
        try:
            return self.connection.ping()
        except redis.ConnectionError:
            return False


class RoleProcess(subprocess.Popen):
    def __init__(self, name, arguments, env, log):
        self.name, self.log, self.id = name, log, None
        with log.open("wb") as output:
            command = [sys.executable, "-m", "toolcell", name, *map(str, arguments)]
            super().__init__(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def wait_until_ready(self):
        def announced():
            text = self.log.read_text()
            assert self.poll() is None, text
            before, serves, _ = text.partition(" serves ")
            return serves and before[before.rindex(f"{self.name}-") :]

        self.id = eventually(announced)
        return self

    def kill(self):
        super().kill()
        self.wait()


class Stack:
    def __init__(self, folder, env=None, workers=1, orchestrators=1, redis_options=(), redis=None):
        self.folder = folder
        self.redis = redis or RedisServer(folder, *redis_options)
        self.env = {
            "TOOLCELL_REDIS_URL": self.redis.url,
            "TOOLCELL_HOME": str(folder / "home"),
            **(env or {}),
        }
        self.roles, self._clients = [], []
        try:
            for name in ["worker"] * workers + ["orchestrator"] * orchestrators:
                self.start_role(name, wait=False)
            for role in self.roles:
                role.wait_until_ready()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self):
        return [role for role in self.roles if role.name == "worker" and role.poll() is None]

    @property
    def orchestrators(self):
        return [role for role in self.roles if role.name == "orchestrator" and role.poll() is None]

    def start_role(self, name, *arguments, env=None, wait=True):
        log = self.folder / f"{name}-{len(self.roles)}.log"
        role = RoleProcess(name, arguments, {**os.environ, **self.env, **(env or {})}, log)
        self.roles.append(role)
        return role.wait_until_ready() if wait else role

    def settings(self, **others):
        """Settings for a client in this process."""
        names = ("redis_url", "home", "store", "lease_seconds")
        given = {name: self.env.get(f"TOOLCELL_{name.upper()}") for name in names}
        return Settings(**{name: value for name, value in given.items() if value} | others)

    def client(self, tenant=None):
        self._clients.append(Client(tenant=tenant, settings=self.settings()))
        return self._clients[-1]

    def cli(self, *arguments, env=None, **options):
        return run_cli(*arguments, env={**self.env, **(env or {})}, **options)

    def logs(self):
        return "\n".join(f"--- {role.log.name}\n{role.log.read_text()}" for role in self.roles)

    def close(self):
        for client in self._clients:
            client.close()
        # Two different signals, since two of one kind can merge: the second cuts the drain short.
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
            for role in self.roles:
                role.send_signal(number)
        for role in self.roles:
            try:
                role.wait(20)
            except subprocess.TimeoutExpired:
                role.kill()
        self.redis.kill()
