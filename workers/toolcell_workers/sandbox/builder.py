"""Runs packages' own set-up code: as one call in a sandbox of its own, which reaches only the index."""

import io
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import IO

from pydantic_core import to_json

from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.wire.allowlist import Allowlist, Flag
from toolcell_proto.wire.layout import SCRATCH
from toolcell_proto.wire.messages import CallContext, Invocation, Setup
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_workers import unparsed
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.containers import Container, Containers
from toolcell_workers.engine.images.output import BUILDS_FOLDER, BuildError, Output, Recipe, read_output
from toolcell_workers.engine.options import ContainerSpec
from toolcell_workers.network import Gate
from toolcell_workers.sandbox.meter import Idle
from toolcell_workers.sandbox.sandbox import Sandbox, SetupError, StaleError
from toolcell_workers.secrets import Secrets

_BUILDS_AT_ONCE = 2
_SENDING_SECONDS = 60  # Beyond the build's own time, to send its files or the end of its log.
_MAX_MESSAGE = 6000
_TOOL_FILE = "build.py"
_TOOL_SOURCE = b"""
from toolcell import tool
from toolcell_runner import builds

tool(builds.wheel)
tool(builds.npm)
"""


class _BuildAttempt(Attempt):
    """Many calls may wait for one image, so its build has no lease, and none of them can stop it."""

    def __init__(self) -> None:
        self.span_id, self.spans = "", []

    @property
    def stopped(self) -> bool:
        return False

    def begin_effect(self) -> bool:
        return False

    def report_print(self, stream: str, text: str) -> None:
        pass


class Builder:
    def __init__(self, settings: Settings, store: FileStore, containers: Containers) -> None:
        self._settings = settings
        self._store = store
        self._containers = containers
        self._slots = threading.Semaphore(_BUILDS_AT_ONCE)
        self._running: dict[Container, Idle] = {}

    def list_running(self) -> list[Idle]:
        """The ledger reserves no memory for a build, so it is measured like an active session."""
        return list(self._running.values())

    @contextmanager
    def run(
        self, image: str, recipe: Recipe, packages: Sequence[str], seconds: float, npm_registry: str | None
    ) -> Iterator[Output]:
        attempt = _BuildAttempt()
        context = CallContext(
            job_id=None, call_id="", attempt=1, idempotency_key="", workspace=SCRATCH, secrets={}, context={}
        )
        arguments = to_json({"packages": packages, "seconds": seconds})
        invocation = Invocation(seconds + _SENDING_SECONDS, recipe, to_json(context), arguments)
        with tempfile.TemporaryFile(dir=self._settings.folder(BUILDS_FOLDER)) as contents:
            if not self._slots.acquire(timeout=max(0, seconds)):
                raise UnavailableError("The worker is busy with other builds. Try again later.")
            try:
                result = self._call(image, invocation, attempt, contents, npm_registry)
            finally:
                self._slots.release()
            if result.error:
                raise self._explain(result.error, ", ".join(packages), attempt)
            yield read_output(unparsed.parsed(result.output), contents)

    def _call(
        self,
        image: str,
        invocation: Invocation,
        attempt: Attempt,
        contents: IO[bytes],
        npm_registry: str | None,
    ) -> CallResult:
        allowlist = Allowlist(flags=Flag.PACKAGES | Flag.BUILD)
        ceiling = self._settings.ceiling
        spec = ContainerSpec(int(ceiling.memory), int(ceiling.disk), allowlist=allowlist)
        setup = Setup(
            memory_bytes=spec.memory_bytes,
            lifetime="call",
            has_workspace=False,
            allowlist=allowlist,
            modules=[_TOOL_FILE],
            preload=False,
            secret_names=(),
            server_command=(),
            server_secret_names=(),
            env={},
        )
        writing, is_open = threading.Lock(), True

        def keep(data: bytes) -> bytes:
            with writing:
                if not is_open or contents.tell() + len(data) > spec.disk_bytes:
                    raise UsageError(f"The build's files are over {spec.disk_bytes // MB} MB, the limit.")
                contents.write(data)
            return b""

        container = self._containers.start(image, spec)
        try:
            sandbox = Sandbox(self._containers, container, spec, self._store)
            self._running[container] = Idle(sandbox, time.monotonic(), is_active=True)
            sandbox.set_up(setup, _bundle(), self._settings.load_seconds)
            gate = Gate(allowlist, attempt, self._settings, sandbox.send_network, npm_registry=npm_registry)
            return sandbox.call(invocation, attempt, Secrets(()), gate, {"output": keep}).result
        except SetupError as error:
            return error.result
        except StaleError:
            raise UnavailableError("A build's sandbox ended before the build could begin.") from None
        finally:
            self._running.pop(container, None)
            self._containers.discard(container)
            with writing:  # A request that is still being served must not change what has been checked.
                is_open = False

    def _explain(self, error: CallError, subject: str, attempt: Attempt) -> Exception:
        first, newline, rest = error.message.partition("\n")
        reason = first[:_MAX_MESSAGE] + newline + rest[-_MAX_MESSAGE:]
        if error.kind is ErrorKind.OUT_OF_MEMORY:
            megabytes = self._settings.ceiling.memory // MB
            reason = f"It needs more than {megabytes} MB of memory, the operator's ceiling."
        elif error.kind is ErrorKind.TIMEOUT:
            reason = "It ran out of time."
        statuses = {span.attributes.get("http.response.status_code") for span in attempt.spans}
        is_passing = error.kind is ErrorKind.UNAVAILABLE or HTTPStatus.BAD_GATEWAY in statuses
        return (UnavailableError if is_passing else BuildError)(f"The build of {subject} failed. {reason}")


def _bundle() -> bytes:
    bundle, member = io.BytesIO(), tarfile.TarInfo(_TOOL_FILE)
    member.size = len(_TOOL_SOURCE)
    with tarfile.open(fileobj=bundle, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(_TOOL_SOURCE))
    return bundle.getvalue()
