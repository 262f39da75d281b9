"""The template imports a toolset's dependencies once, then only forks.

It never sees arguments, results or secrets, so no child inherits an earlier call's.
"""

import gc
import io
import json
import os
import signal
import site
import socket
import sys
import tarfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from toolcell_runner.authoring.loading import install_toolcell_module, warm_up
from toolcell_runner.frames import Kind
from toolcell_runner.layout import SCRATCH, TEMPLATE_UID, TOOL_UID, TOOLSET
from toolcell_runner.template import wire
from toolcell_runner.template.child import Toolset, become_child, serve_mcp_calls, serve_one_call
from toolcell_runner.template.dependencies import import_dependencies
from toolcell_runner.template.randomness import find_reseeders

_REHEARSALS = 20  # Enough for the interpreter to specialise the code, which each child would otherwise do.


def serve(supervisor: socket.socket, runner: str, packages: str) -> NoReturn:
    setup = json.loads(wire.receive(supervisor)[0])
    _unpack(wire.receive(supervisor)[0])
    # A child that becomes (tool, tool, tool) can neither signal, read nor limit a process with these.
    os.setresuid(TEMPLATE_UID, TOOL_UID, TEMPLATE_UID)

    os.chdir(TOOLSET)
    del sys.argv[1:]
    stand_in = str(Path(__file__).with_name("path"))
    sys.path.append(stand_in)
    os.environ.update(
        setup["environment"],
        HOME=SCRATCH,
        PATH=f"{packages}/bin:{os.environ['PATH']}",
        PYTHONPATH=f"{runner}:{packages}:{stand_in}",
    )
    site.addsitedir(packages)
    if setup["relay"] is not None:
        from toolcell_runner.network.sockets import route_sockets

        route_sockets(setup["relay"])
    install_toolcell_module()
    warm_up(Path(TOOLSET))
    if not setup["mcp"]:
        import_dependencies(Path(TOOLSET))
    toolset = Toolset(setup["modules"])
    for _ in range(_REHEARSALS):
        toolset.rehearse()
    if setup["preload"]:
        toolset.load()
    _end_other_processes()
    gc.collect()
    reseeders = find_reseeders()
    gc.freeze()  # Or a child's first collection would copy every page of the heap.
    wire.send(supervisor, Kind.READY)

    while True:
        likely_tool, descriptors = wire.receive(supervisor)
        child = os.fork()
        if child == 0:
            supervisor.close()
            for reseed in reseeders:
                reseed()
            if setup["mcp"]:
                become_child(partial(serve_mcp_calls, setup["mcp"]), *descriptors)
            become_child(partial(serve_one_call, toolset, likely_tool.decode()), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        _, status = os.waitpid(child, 0)
        wire.send(supervisor, Kind.EXITED, b"%d" % os.waitstatus_to_exitcode(status))


def _unpack(bundle: bytes) -> None:
    with tarfile.open(fileobj=io.BytesIO(bundle), mode="r|gz") as archive:
        for member in archive:
            path = Path(TOOLSET, member.name)
            if member.isfile() and path.resolve().is_relative_to(TOOLSET):
                path.parent.mkdir(parents=True, exist_ok=True)
                member.mode = 0o555 if member.mode & 0o100 else 0o444
                archive.makefile(member, str(path))
                archive.chmod(member, str(path))


def _end_other_processes() -> None:
    """Whatever an import started would outlive every sweep, and could watch every call."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
