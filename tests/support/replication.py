"""A primary and its replica, behind Sentinels or behind a proxy."""

import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import suppress

import redis

from tests.support.components import free_port
from tests.support.stack import RedisServer, Tls, eventually
from toolcell_runtime.ledger.connection import _ALONE_SECONDS
from toolcell_runtime.ledger.script import key

DOWN_AFTER_MS = 1500
SERVICE = "ledger"
SENTINEL_PASSWORD = "sentinels-own"


class Pair:
    def __init__(self, folder, tls=None):
        self.servers = []
        for name in ("first", "second"):
            (folder / name).mkdir()
            (folder / name / "redis.conf").write_text("")  # Where a server notes a change of role.
            server = RedisServer(
                folder / name,
                *("--repl-diskless-sync-delay", "0", "--masterauth", "shared"),
                tls=tls,
                password="shared",
                config=folder / name / "redis.conf",
            )
            self.servers.append(server)
        self.primary, self.replica = self.servers
        self.replica.connection.replicaof("127.0.0.1", self.primary.port)
        self.replica.connection.config_rewrite()
        self.wait_for_link()

    @property
    def connection(self):
        return self.primary.connection

    def wait_for_link(self):
        eventually(lambda: self.connection.info("replication").get("slave0", {}).get("state") == "online")

    def wait_until_counted(self):
        """Until toolcell waits for the replica."""
        self.wait_for_link()
        eventually(lambda: self.connection.hget(key("replicas", "count"), "count") == b"1")
        time.sleep(_ALONE_SECONDS)  # Each process goes on believing in no replica for this long.

    def swap(self):
        self.primary, self.replica = self.replica, self.primary

    def kill(self):
        for server in self.servers:
            server.kill()


class Sentinel:
    def __init__(self, path, primary, tls):
        self.port = free_port()
        options = tls.server_options(self.port) if tls else []
        path.write_text(
            f"bind 127.0.0.1\nport {self.port}\nrequirepass {SENTINEL_PASSWORD}\n"
            f"sentinel monitor {SERVICE} 127.0.0.1 {primary.port} 2\n"
            f"sentinel auth-pass {SERVICE} {primary.password}\n"
            f"sentinel down-after-milliseconds {SERVICE} {DOWN_AFTER_MS}\n"
            f"sentinel failover-timeout {SERVICE} 3000\n"
        )
        command = ["redis-server", path, "--sentinel", "--logfile", path.with_suffix(".log"), *options]
        self.process = subprocess.Popen(command)
        secure = {"ssl": True, "ssl_ca_certs": tls.certificate} if tls else {}
        self.connection = redis.Redis(
            "127.0.0.1", self.port, password=SENTINEL_PASSWORD, protocol=2, **secure
        )

    def state(self):
        with suppress(redis.ConnectionError):
            return self.connection.sentinel_master(SERVICE)


class SentinelGroup(Pair):
    """Call `wait_until_ready` before each fault."""

    def __init__(self, folder, has_tls=False):
        tls = Tls(folder) if has_tls else None
        super().__init__(folder, tls)
        self.sentinels = [Sentinel(folder / f"sentinel-{n}.conf", self.primary, tls) for n in range(3)]
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels)
        self.url = f"redis+sentinel://:shared@{hosts}/{SERVICE}?sentinel_password={SENTINEL_PASSWORD}"
        if tls:
            self.url = f"{self.url.replace('redis', 'rediss', 1)}&ssl_ca_certs={tls.certificate}"
        for sentinel in self.sentinels:
            eventually(sentinel.state)
            # Sentinel's own periods would make each failover take half a minute.
            periods = ("INFO-PERIOD", 500, "PUBLISH-PERIOD", 500, "TILT-PERIOD", 1000)
            sentinel.connection.execute_command("SENTINEL", "DEBUG", *periods)

    def wait_until_ready(self):
        """Until the Sentinels could fail over, and toolcell waits for the replica."""

        def is_ready(sentinel):
            state, replicas = sentinel.state(), sentinel.connection.sentinel_slaves(SERVICE)
            if state["port"] != self.primary.port:  # They can also fail over unasked, on a loaded machine.
                self.swap()
                return False
            links = [(each["flags"], each["master-link-status"]) for each in replicas]
            return (state["flags"], state["num-other-sentinels"], links) == ("master", 2, [("slave", "ok")])

        eventually(lambda: all(map(is_ready, self.sentinels)), 120)
        self.wait_until_counted()

    def wait_for_promotion(self):
        eventually(lambda: all(each.state()["port"] == self.replica.port for each in self.sentinels), 120)
        self.swap()

    def fail_over_as_planned(self):
        def is_accepted():
            with suppress(redis.ResponseError):  # It has no fresh news of the replica yet.
                return self.sentinels[0].connection.execute_command("SENTINEL", "FAILOVER", SERVICE)

        eventually(is_accepted)
        self.wait_for_promotion()

    def kill_primary(self):
        self.primary.kill()
        self.wait_for_promotion()
        self.replica.start()

    def restart_primary(self):
        self.primary.restart()

    def lose_replica(self):
        """For long enough that toolcell goes on without it."""
        self.replica.kill()
        eventually(lambda: self.connection.hget(key("replicas", "count"), "count") == b"0")
        self.replica.start()

    def freeze_primary(self, meanwhile=lambda: None):
        frozen = self.primary.process
        frozen.send_signal(signal.SIGSTOP)
        try:
            self.wait_for_promotion()
            meanwhile()
        finally:
            frozen.send_signal(signal.SIGCONT)

    def kill(self):
        for sentinel in self.sentinels:
            sentinel.process.kill()
            sentinel.process.wait()
        super().kill()


class ProxiedPair(Pair):
    """Like a managed Redis: new connections go to the primary, and old ones stay where they are."""

    def __init__(self, folder):
        super().__init__(folder)
        self._proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forwarder)
        self._proxy.daemon_threads, self._proxy.pair = True, self
        threading.Thread(target=self._proxy.serve_forever, args=[0.05], daemon=True).start()
        self.url = f"redis://:shared@127.0.0.1:{self._proxy.server_address[1]}/0"

    def fail_over(self):
        self.connection.execute_command("FAILOVER")
        eventually(lambda: self.replica.connection.info("replication")["role"] == "master")
        self.swap()

    def kill(self):
        self._proxy.shutdown()
        self._proxy.server_close()
        super().kill()


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.pair.primary.port)) as far:
            threading.Thread(target=_copy, args=[far, self.request], daemon=True).start()
            _copy(self.request, far)


def _copy(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
