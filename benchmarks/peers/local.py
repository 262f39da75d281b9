"""Peers that use no Docker and no queue. They show what isolation and durability cost."""

import os
import sys

from jupyter_client.manager import start_new_kernel
from sandlock import Sandbox

from benchmarks.peers.contenders import Peer


class Ipykernel(Peer):
    """One interpreter on the host, which keeps its imports and is confined by nothing."""

    name = "ipykernel"

    def __init__(self) -> None:
        self._manager, self._kernel = start_new_kernel(extra_arguments=["--log-level=ERROR"])
        self.python("import subprocess")

    def python(self, program: str) -> str:
        messages: list[dict] = []
        self._kernel.execute_interactive(program, output_hook=messages.append)
        return "".join(message["content"].get("text", "") for message in messages)

    def execute(self, *command: str) -> str:
        return self.python(f"print(subprocess.check_output({command!r}, text=True), end='')")

    def close(self) -> None:
        self._kernel.stop_channels()
        self._manager.shutdown_kernel(now=True)


class Sandlock(Peer):
    """A new process on the host for each call, confined by Landlock and seccomp."""

    name = "Sandlock"

    def python(self, program: str) -> str:
        return self.execute(sys.executable, "-c", program)

    def execute(self, *command: str) -> str:
        folders = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev", sys.prefix, sys.base_prefix]
        with Sandbox(name=os.urandom(8).hex(), fs_readable=list(filter(os.path.exists, folders))) as sandbox:
            return sandbox.run(list(command), timeout=60).stdout.decode()


LOCAL_PEERS = (Ipykernel, Sandlock)
