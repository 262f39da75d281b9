"""Checks of this machine, each of which says what it found or what to do."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

from toolcell.cli.console import counted
from toolcell.client.blocking import Client
from toolcell.stack.joining import join_stack
from toolcell.stack.redis_daemon import find_program
from toolcell_proto.errors import ToolcellError, UnavailableError
from toolcell_proto.message import Message
from toolcell_runtime.ledger.connection import BlockingConnection, identify, run_now
from toolcell_runtime.ledger.membership import Membership
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.engine.checks import describe_engine
from toolcell_workers.engine.connection import DEBIAN_BASE, has_outdated_base

_PATIENCE_SECONDS = 2
_TOOL = '''\
import platform
from toolcell import tool

@tool
def python_version() -> str:
    """Say which Python runs in the sandbox."""
    return platform.python_version()
'''


class Finding(Message):
    subject: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


class _Warning(Exception):
    """Something that works, and may surprise."""


def examine(on_waiting: Callable[[str], None]) -> Iterator[Finding]:
    try:
        settings = load_settings()
    except ToolcellError as error:
        yield Finding(subject="settings", verdict="failed", detail=str(error))
        return
    checks: dict[str, Callable[[Settings], str]] = {
        "settings": _check_settings,
        "docker": _check_docker,
        "redis": _check_redis,
    }
    if settings.redis_url:
        del checks["docker"]  # It is the workers that need one, and they may be elsewhere.
    findings = {subject: _find(subject, check, settings) for subject, check in checks.items()}
    if all(each.verdict != "failed" for each in findings.values()):
        findings["sandbox"] = _find("sandbox", lambda settings: _call_a_tool(settings, on_waiting), settings)
    # An engine can pass every check and still refuse a sandbox, so only a call that ran makes it "ok".
    has_run = "sandbox" in findings and findings["sandbox"].verdict == "ok"
    if (docker := findings.get("docker")) and docker.verdict == "ok" and not has_run:
        detail = f"{docker.detail} It answers, but no tool has run on it: see below."
        findings["docker"] = Finding(subject="docker", verdict="warning", detail=detail)
    yield from findings.values()


def _find(subject: str, check: Callable[[Settings], str], settings: Settings) -> Finding:
    try:
        return Finding(subject=subject, verdict="ok", detail=check(settings))
    except _Warning as warning:
        return Finding(subject=subject, verdict="warning", detail=str(warning))
    except (ToolcellError, OSError) as error:
        return Finding(subject=subject, verdict="failed", detail=str(error))


def _check_settings(settings: Settings) -> str:
    return f"Set: {', '.join(sorted(settings.model_fields_set)) or 'nothing'}. Home: {settings.home}."


def _check_docker(settings: Settings) -> str:
    description = describe_engine(settings)
    if has_outdated_base(settings.base_image):
        raise _Warning(
            f"{description} An earlier release built {DEBIAN_BASE}, so the code tools lack git, curl, ps, "
            "patch and venv. Run `toolcell build-base` again, with any --package that you gave before."
        )
    return description


def _check_redis(settings: Settings) -> str:
    with closing(join_stack(settings)) as stack:
        identify(stack.redis_url)  # Fails at once, where a connection would retry.
        connection = BlockingConnection(
            stack.redis_url, patience_seconds=_PATIENCE_SECONDS, waits_for_replicas=False
        )
        membership = Membership(connection, settings, stack.id)
        membership.status()  # The ledger's function must load and run.
        faults = membership.durability_faults()
        replicas = 0
        if settings.redis_url:
            try:
                replicas = connection.count_replicas()
            except UnavailableError as error:
                faults.append(f"no replica can be waited for. {str(error).rstrip('.')}")
        run_now(connection.close())
    waiting = f" toolcell waits for {counted(replicas, 'replica')}." if replicas else ""
    if faults:
        raise _Warning(f"It could lose accepted jobs: {'; '.join(faults)}.{waiting}")
    if settings.redis_url:
        return f"The one at TOOLCELL_REDIS_URL answers.{waiting}"
    program = find_program() or f"the image {settings.redis_image}"
    return f"Private, from {program}{'' if stack.id else ', kept running by `toolcell up`'}."


def _call_a_tool(settings: Settings, on_waiting: Callable[[str], None]) -> str:
    with tempfile.TemporaryDirectory() as folder, Client(settings=settings, on_waiting=on_waiting) as client:
        path = Path(folder, "doctor.py")
        path.write_text(_TOOL)
        result = client.load(path).call("python_version", {})
    if result.error:
        raise UnavailableError(result.error.message)
    return f"A call went through the queue and ran on Python {result.output}."
