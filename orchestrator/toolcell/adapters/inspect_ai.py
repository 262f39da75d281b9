"""A session for each sample of an Inspect evaluation.

Inspect imports this module whichever sandbox it uses, so the client is imported only when it is needed.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import anyio
from pydantic import BaseModel, ValidationError

from toolcell.adapters import require
from toolcell.adapters.machine import TIMEOUT_SECONDS, CommandTimeoutError, Machine
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES
from toolcell_proto.errors import NotFoundError, UnavailableError, UsageError
from toolcell_proto.wire.layout import TOOL_UID

require("inspect_ai", extra="inspect")

import yaml
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

if TYPE_CHECKING:
    from toolcell.client.client import AsyncClient
    from toolcell.client.session import AsyncSession

_CANNOT_EXECUTE = 126  # The exit code of a program that exists and could not be started.


class ToolcellConfig(BaseModel, frozen=True, extra="forbid"):
    """The options of `client.session`, for each sample."""

    packages: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    env: dict[str, str] = {}
    image: str | None = None
    timeout: float = TIMEOUT_SECONDS
    memory: int | str = MEMORY_BYTES
    disk: int | str = DISK_BYTES

    def __hash__(self) -> int:
        """Inspect hashes configs, and `env` cannot be hashed."""
        return hash((self.packages, self.allow, self.image))


@dataclass
class _Run:
    """What the tasks of one `eval()` share."""

    client: "AsyncClient"
    sessions: "set[AsyncSession]" = field(default_factory=set)

    async def delete(self, session: "AsyncSession") -> None:
        with anyio.CancelScope(shield=True):
            await session.files.delete()
            self.sessions.discard(session)


_run: ContextVar[_Run] = ContextVar("toolcell_run")


@sandboxenv(name="toolcell")
class ToolcellSandbox(SandboxEnvironment):
    def __init__(self, session: "AsyncSession") -> None:
        super().__init__()
        self.session = session
        self._machine = Machine(session)

    @classmethod
    def config_files(cls) -> list[str]:
        return ["toolcell.yaml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> ToolcellConfig:
        return ToolcellConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        from toolcell.client.client import AsyncClient
        from toolcell.coding import code_tools

        code_tools(**dict(_read_config(config)))  # A bad option stops the task, and not each of its samples.
        if _run.get(None) is None:
            _run.set(_Run(await anyio.to_thread.run_sync(AsyncClient)))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _run.get()
        session = await run.client.session(**dict(_read_config(config)))
        run.sessions.add(session)
        return {"default": cls(session)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await _run.get().delete(environment.as_type(cls).session)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        """Inspect calls this once for each config, after the run's last task."""
        run = _run.get()
        async with run.client:
            while run.sessions:
                session = run.sessions.pop()
                if cleanup:
                    await run.delete(session)
                else:
                    run.client.services.sessions.discard(session.id)
                    print(f"Kept a session. To delete it: inspect sandbox cleanup toolcell {session.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        from toolcell.client.client import AsyncClient

        if id is None:
            raise SystemExit("Give a session's id. This tenant's other sessions may not be Inspect's.")
        try:
            async with AsyncClient() as client:
                await (await client.session(id=id)).files.delete()
        except (UsageError, UnavailableError) as error:
            raise SystemExit(str(error)) from None

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A command is never repeated, and the queue limits how many run, so the last two have no effect."""
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            with _inspects_errors():
                code, stdout, stderr, is_cut = await self._machine.run(
                    cmd, stdin=input, env=env, cwd=cwd, timeout=timeout, max_output_bytes=limit
                )
        except ValueError as error:  # Such as an overlong command. Raising would end the whole sample.
            return ExecResult(success=False, returncode=_CANNOT_EXECUTE, stdout="", stderr=str(error))
        if is_cut:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if code == _CANNOT_EXECUTE and stderr.startswith(f"{cmd[0]}: {os.strerror(errno.EACCES)}\n"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        with _inspects_errors():
            await self._machine.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspects_errors():
            content = await self._machine.read(file, limit)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content


def _read_config(config: SandboxEnvironmentConfigType | None) -> ToolcellConfig:
    try:
        given = yaml.safe_load(Path(config).read_bytes()) if isinstance(config, str) else config
        return ToolcellConfig.model_validate(given or {})
    except ValidationError as error:
        reason = "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
    except (OSError, yaml.YAMLError) as error:
        reason = str(error)
    raise UsageError(
        f"The sandbox config {config} cannot be used ({reason}). Give a ToolcellConfig, or a YAML file "
        f"with any of {', '.join(ToolcellConfig.model_fields)}."
    )


def _check_user(user: str | None) -> None:
    if user not in (None, "nobody", str(TOOL_UID)):
        raise SandboxUserUnsupportedError(
            f"A toolcell sandbox runs everything as nobody, and cannot act as {user!r}. Leave out user=, "
            "and put what needs root in the config's image."
        )


@contextmanager
def _inspects_errors() -> Iterator[None]:
    try:
        yield
    except CommandTimeoutError as error:
        raise SandboxTimeoutError(str(error), error.stdout + error.stderr, reason="command") from None
    except (NotFoundError, UnavailableError) as error:
        raise SandboxUnavailableError(str(error)) from None
