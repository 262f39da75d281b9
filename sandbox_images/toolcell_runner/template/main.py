"""The template imports a toolset's dependencies once, then only forks.

It never sees arguments, results or secrets, so no child inherits an earlier call's.
"""

import gc
import io
import os
import shutil
import signal
import site
import socket
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from toolcell_proto.wire.frames import HEADER, Kind, encode
from toolcell_proto.wire.layout import PACKAGES, SCRATCH, TEMPLATE_UID, TOOL_UID, TOOLSET, USER_BASE
from toolcell_proto.wire.messages import FIRST_KERNEL, Setup
from toolcell_proto.wire.project import import_path
from toolcell_runner.authoring.loading import import_folders, project_roots, warm_up
from toolcell_runner.authoring.stand_in import install_toolcell_module
from toolcell_runner.template.channel import Channel, receive
from toolcell_runner.template.child import become_child, serve_calls
from toolcell_runner.template.dependencies import find_files, find_imports, import_dependencies, parse_files
from toolcell_runner.template.randomness import find_reseeders
from toolcell_runner.template.scratch import restore_snapshot, take_snapshot
from toolcell_runner.template.secrets import find_declared_secrets
from toolcell_runner.template.shutdown import flush_prints
from toolcell_runner.template.toolset import Toolset

_WARM_UP_CALLS = 20  # Enough for the interpreter to specialise the code, which each child would otherwise do.


def serve(supervisor: socket.socket) -> NoReturn:
    setup = Setup.decode(receive(supervisor)[1])
    _unpack(receive(supervisor)[1])
    if setup.authorities:
        from toolcell_runner.network.trust import write_bundle

        write_bundle(setup.authorities, setup.env)
    # Imports run as the tool's user. `os.access` and programs go by the real user, so that must match.
    os.setresuid(TOOL_UID, TOOL_UID, TEMPLATE_UID)

    _set_environment(setup)
    site.USER_BASE = site.USER_SITE = None  # They were worked out for the supervisor's home folder.
    _prepare_interpreter(setup)
    if setup.server_command:
        from toolcell_runner.mcp.server import Server

        tools: Server | Toolset = Server(setup.server_command, setup.server_secret_names)
    else:
        tools = _import_toolset(setup)
    flush_prints()  # Or each child would print again what an import left in a buffer.
    _end_other_processes()
    scratch = take_snapshot(Path(SCRATCH))
    # Its real and saved users are not the tool's, so no child can signal, read or limit the template.
    os.setresuid(TEMPLATE_UID, TOOL_UID, TEMPLATE_UID)
    gc.collect()
    reseeders = find_reseeders()
    gc.freeze()  # Or a child's first collection would copy every page of the heap.
    supervisor.sendall(encode(Kind.READY))

    def fork() -> int:
        header, descriptors, _, _ = socket.recv_fds(supervisor, HEADER.size, 3)
        likely_tool = receive(supervisor, header)[1].decode()
        try:
            if child := os.fork():
                return child
            supervisor.close()
            for reseed in reseeders:
                reseed()
            if setup.lifetime == "call" or likely_tool == FIRST_KERNEL:
                restore_snapshot(scratch)
            become_child(tools, likely_tool, *descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    if setup.lifetime == "session":
        from toolcell_runner.template.session import fork_on_demand

        fork_on_demand(supervisor, fork)
    while True:
        _, status = os.waitpid(fork(), 0)
        supervisor.sendall(encode(Kind.EXITED, b"%d" % os.waitstatus_to_exitcode(status)))


def serve_as_fresh_kernel() -> NoReturn:
    """Where a kernel restarts if the session has its own version of a package that was imported ahead."""
    setup, supervisor = Setup.decode(sys.argv[1].encode()), socket.socket(fileno=int(sys.argv[2]))
    supervisor.set_inheritable(False)
    _prepare_interpreter(setup)
    toolset = Toolset(setup, set())
    toolset.preload()
    (channel := Channel(supervisor)).expect_replies()
    serve_calls(toolset, channel, [])
    os._exit(0)


def _set_environment(setup: Setup) -> None:
    """The variables for the network and for secrets are set later, so the caller's cannot replace them."""
    programs = f"{USER_BASE}/bin:{PACKAGES}/bin" if setup.has_kernel else f"{PACKAGES}/bin"
    path = ":".join(filter(None, [setup.env.get("PATH"), programs, os.environ["PATH"]]))
    secrets = {*setup.secret_names, *setup.server_secret_names}
    chosen = {name: value for name, value in setup.env.items() if name not in secrets}
    os.environ.update({"USER": "nobody", "LANG": "C.UTF-8", "HOME": SCRATCH, **chosen, "PATH": path})
    if project_roots(TOOLSET) is not None:  # For a child process, such as `python -m acme`.
        os.environ["PYTHONPATH"] = ":".join(
            filter(None, [chosen.get("PYTHONPATH"), *import_folders(TOOLSET)])
        )
    time.tzset()


def _prepare_interpreter(setup: Setup) -> None:
    os.chdir(TOOLSET)
    del sys.argv[1:]
    sys.path.append(str(Path(__file__).with_name("path")))
    if setup.allowlist:
        from toolcell_runner.network.sockets import use_proxy

        use_proxy(setup.allowlist)
    if setup.has_kernel:
        from toolcell_runner.title import set_title

        set_title()
        signal.signal(signal.SIGINT, lambda *_: None)  # A tool that can be interrupted sets its own handler.
    site.addsitedir(PACKAGES)
    if setup.allowlist:
        from toolcell_runner.network.trust import use_bundle

        use_bundle()
    install_toolcell_module()


def _import_toolset(setup: Setup) -> Toolset:
    files = find_files(Path(TOOLSET))
    modules = [import_path(module, project_roots(TOOLSET) or ()) for module in setup.modules]
    trees = parse_files(files, modules)
    warm_up(Path(TOOLSET), [files[path] for path in trees])
    import_dependencies(find_imports(trees, modules), setup.secret_names)
    if "logging" in sys.modules:
        from toolcell_runner.template.logs import show_tool_logs

        show_tool_logs(f"{TOOLSET}/")
    if "sqlite3" in sys.modules or "sqlalchemy" in sys.modules:
        from toolcell_runner.template.databases import read_wal_databases

        read_wal_databases()
    toolset = Toolset(setup, find_declared_secrets(trees.values()))
    for _ in range(_WARM_UP_CALLS):
        toolset.warm_up()
    if setup.preload:
        toolset.preload()
    return toolset


def _unpack(bundle: bytes) -> None:
    with tarfile.open(fileobj=io.BytesIO(bundle), mode="r|gz") as archive:
        for member in archive:
            path = Path(TOOLSET, member.name)
            if member.isfile() and path.resolve().is_relative_to(TOOLSET):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), file)
                path.chmod(0o555 if member.mode & 0o100 else 0o444)


def _end_other_processes() -> None:
    """A process that an import started would not be killed after calls, and could watch them all."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
