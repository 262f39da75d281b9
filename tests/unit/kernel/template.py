"""Loads the kernel's tools, then forks a kernel for each connection, as a sandbox's template does."""

import os
import signal
import sys
from multiprocessing.connection import Listener
from pathlib import Path

import matplotlib.pyplot  # noqa: F401
import pandas  # noqa: F401

# `-I` ignores PYTHONPATH, and the installed toolcell may be another checkout's.
CHECKOUT = Path(__file__).resolve().parents[3]
sys.path[:0] = [
    str(CHECKOUT / folder) for folder in ("orchestrator", "proto", "runtime", "sandbox_images", "workers")
]

from toolcell import ToolFailure  # noqa: E402
from toolcell.coding.toolset.kernel import tools  # noqa: E402
from toolcell_runner.template.channel import Channel, RequestError  # noqa: E402


class Worker:
    def __init__(self, connection):
        self.connection = connection

    def ask(self, service, body):
        self.connection.send(("ask", (service, body)))
        if (reply := self.connection.recv()) is None:
            raise RequestError("Refused.")
        return reply


def serve(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)
    home = Path(connection.recv())
    os.environ["HOME"] = str(home)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(home / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    Channel.current = Worker(connection)
    connection.send(os.getpid())
    while True:
        name, arguments = connection.recv()
        os.chdir(home / "workspace")
        try:
            connection.send(("answer", getattr(tools, name)(*arguments)))
        except ToolFailure as failure:
            connection.send(("answer", {"failure": failure.code}))


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with Listener(sys.argv[1]) as listener:
    print("ready")
    while True:
        connection = listener.accept()
        if not os.fork():
            try:
                serve(connection)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        connection.close()
