"""A stand-in for Docker's socket that passes requests to the real engine, and spoils the chosen ones."""

import json
import re
import socket
import socketserver
import threading
from contextlib import suppress

STEPS = {
    "create": rb"POST \S+/containers/create\?name=toolcell-sandbox",
    "attach": rb"POST \S+/containers/toolcell-sandbox\S+/attach",
    "start": rb"POST \S+/containers/toolcell-sandbox\S+/start",
}
_REFUSAL = b'HTTP/1.1 500 Error\r\nConnection: close\r\nContent-Length: 22\r\n\r\n{"message": "no room"}'


class EngineProxy(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, engine_path):
        super().__init__(str(path), _Connection)
        self.engine_path = engine_path
        self.faults = {}
        """By step, what befalls its next requests: "stall" once it is done, or "refuse" it."""
        self.is_away = False
        """Whether it hangs up on new connections."""
        self.info = None
        """If set, what it says to `docker info`."""
        self.connections = set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def cut(self):
        """Break every connection, as a restart of the engine would."""
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Connection(socketserver.BaseRequestHandler):
    stalled = False

    def finish(self):
        self.server.connections.discard(self.request)

    def handle(self):
        if self.server.is_away:
            return
        self.server.connections.add(self.request)
        with socket.socket(socket.AF_UNIX) as engine, suppress(OSError):
            engine.connect(self.server.engine_path)
            threading.Thread(target=self._pass_replies, args=[engine], daemon=True).start()
            while data := self.request.recv(65536):
                if self.server.info and re.match(rb"GET \S*/info ", data):
                    body = json.dumps(self.server.info).encode()
                    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
                    self.request.sendall(head + body)
                    continue
                for step, faults in self.server.faults.items():
                    if faults and re.match(STEPS[step], data):
                        self.stalled = True
                        if faults.pop() == "refuse":
                            self.request.sendall(_REFUSAL)
                            while self.request.recv(65536):
                                pass
                            return
                engine.sendall(data)
            engine.shutdown(socket.SHUT_RDWR)

    def _pass_replies(self, engine):
        with suppress(OSError):
            while data := engine.recv(65536):
                if not self.stalled:
                    self.request.sendall(data)
            self.request.shutdown(socket.SHUT_WR)
