"""The ledger's Lua script, and the errors that it can give."""

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic_core import to_json

from toolcell_proto.errors import (
    BusyError,
    KeyClashError,
    NotFoundError,
    QuotaError,
    ToolcellError,
    UnavailableError,
    UsageError,
)

# Each part uses only those before it.
_PARTS = """
    base room memory work_records slots tickets lanes scheduler waits values work idempotency results
    sessions history changes usage job_records requests jobs stacks budgets rate_limits leases damage
    hosting roles client_toolsets client_workspaces client_sessions client_calls client_jobs nested
    progress retrying deletion mailboxes traces replicas upgrade main
""".split()  # noqa: SIM905

_DECLARATION = re.compile(r"^local (function )?(?P<names>\w+(, \w+)*)(?P<definition>\(| =)?", re.MULTILINE)
# A variable's name. The alternatives before it pass over comments, strings, fields and a table's keys.
_WORD = re.compile(r"""--.*|'[^'\n]*'|"[^"\n]*"|\.\.|\.\w+|\w+ = |(?P<name>\w+)""")
_INTAKE = {
    "submit_work",
    "submit_job",
    "create_session",
    "reserve_bundle",
    "reserve_submitted_value",
    "save_toolset",
    "create_workspace",
}

MAX_BATCH = 64  # Redis serves nobody else meanwhile.

Command = tuple[str | bytes | int | float, ...]


class MissingBundleError(NotFoundError):
    """The bundle has expired, and whoever still has its bytes can store it again."""


class UnreachableError(UnavailableError):
    """Redis did not answer, or cannot work for now, so what was sent may or may not have been done."""


class InDoubtError(UnavailableError):
    """A submission went unanswered, so long ago that its record would have expired."""


class DamagedValueError(UnavailableError):
    """Waiting will not bring the value back."""


DAMAGED = (
    "A stored argument, result or message is missing or damaged. If the file store or Redis has lost data, "
    "restore it from a backup."
)
BUNDLE_EXPIRED = "The toolset's code has expired from Redis. Load the toolset again."
BUSY = "Redis is near its memory limit, so new work has to wait. Let jobs finish, or raise its maxmemory."
_KEPT = "A finished job is kept for TOOLCELL_RETENTION_SECONDS, 7 days by default, unless it is deleted."
NO_WORKSPACE = (
    "There is no workspace {}. Check the id and the tenant, or make a new one. A workspace is deleted with "
    "its job, or once it has gone unused for TOOLCELL_RETENTION_SECONDS, 7 days by default."
)
_REFUSALS: dict[str, tuple[type[ToolcellError], str]] = {
    "budget_spent": (UsageError, "{} Nothing more was retried. Raise the budget first."),
    "busy": (BusyError, BUSY),
    "bytes_held": (
        QuotaError,
        "The tenant {} MB, so nothing was submitted. Delete workspaces, wait for jobs to expire, or have "
        "the operator raise `held`.",
    ),
    "damaged": (DamagedValueError, DAMAGED),
    "deleting": (
        UsageError,
        "The group {!r} is being deleted. Wait for that, or delete it again to finish.",
    ),
    "full": (
        UnavailableError,
        "Redis has no room for this, and nothing that would free some is under way. Raise its maxmemory, "
        "or give all roles one TOOLCELL_STORE, so that large values and finished jobs go there.",
    ),
    "in_doubt": (
        InDoubtError,
        "Redis's answer to this submission was lost, and any record of it has expired since. It may have "
        "run, so it was not submitted again. Check what happened before repeating it.",
    ),
    "in_use": (UsageError, "The workspace is in use. Wait for its job or its calls to end, or cancel them."),
    "key_clash": (KeyClashError, "{}. Nothing ran. If this is a different request, give it another key."),
    "key_in_doubt": (
        KeyClashError,
        "{} like this one, in a toolset of the same name that may be an earlier version of this. "
        "Nothing ran. If it is another toolset, give it another name, or this call another key.",
    ),
    "older_roles": (
        UnavailableError,
        "Workers or orchestrators of an older toolcell are using this Redis. Stop them all "
        "(`toolcell down`, or `docker compose down`), end any program that has the older version, and "
        "start again. Nothing queued is lost.",
    ),
    "newer_format": (
        UnavailableError,
        "Redis holds records of format {}, which a newer toolcell wrote. Upgrade toolcell to read them.",
    ),
    "no_bundle": (MissingBundleError, BUNDLE_EXPIRED),
    "no_group": (NotFoundError, "There is no group {!r}. A group ends with its last job. " + _KEPT),
    "no_job": (
        NotFoundError,
        "There is no job {}. Check the id and the tenant by listing jobs, as with `toolcell jobs`. " + _KEPT,
    ),
    "no_session": (
        NotFoundError,
        "There is no session {}. It was closed, or has reached the end of its life.",
    ),
    "no_store": (
        UnavailableError,
        "A large value is in a file store that this process cannot reach, and no role that can is running. "
        "Start one, or set TOOLCELL_STORE to the store that the roles use.",
    ),
    "no_workspace": (NotFoundError, NO_WORKSPACE),
    "not_pending": (UsageError, "Call {} is not waiting for a decision. It may have been decided already."),
    "sub_agent": (UsageError, "This is a sub-agent, which is a part of job {}. Delete that."),
    "tokens_spent": (
        QuotaError,
        "The tenant {} tokens for today, so nothing was submitted. The count starts anew at midnight UTC. "
        "The operator can raise `daily_tokens`.",
    ),
    "too_many": (
        BusyError,
        "The tenant {}, so new work has to wait for one to end. The operator sets the limit.",
    ),
    "unfinished": (UsageError, "Job {} has not finished. Wait for its result before continuing it."),
}


def key(*parts: str) -> str:
    return ":".join(("toolcell", *parts))


def source() -> str:
    """The parts, each in a block of its own, since Lua allows only 200 local names at once.

    For the same reason, the functions that later parts use become fields of one table.
    """
    parts, blocks = _read_parts(), ["-- luacheck: max line length 160", "local shared = {}"]
    functions: set[str] = set()

    def qualify(word: re.Match[str]) -> str:
        return f"shared.{word[0]}" if word["name"] in functions else word[0]

    for number, part in enumerate(parts):
        used = set(re.findall(r"\w+", "".join(parts[number + 1 :])))
        functions |= used.intersection(re.findall(r"^local function (\w+)", part, re.MULTILINE))
        qualified = _WORD.sub(qualify, part).replace("local function shared.", "function shared.")
        blocks.append(_as_block(qualified, used))
    return "\n".join(blocks)


def _as_block(part: str, used: set[str]) -> str:
    """The variables that later parts use are declared ahead of the block."""
    shared = []

    def hoist(declaration: re.Match[str]) -> str:
        if used.isdisjoint(declaration["names"].split(", ")):
            return declaration[0]
        shared.append(f"local {declaration['names']}\n")
        return declaration[0].removeprefix("local ") if declaration["definition"] else ""

    block = _DECLARATION.sub(hoist, part)
    return f"{''.join(shared)}do\n{block}end"


@cache
def _read_parts() -> list[str]:
    return [(files(__package__) / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS]


@cache
def _name() -> str:
    """Each version of the source has its own, so processes of two versions do not replace each other's."""
    return f"toolcell_{hashlib.sha256(''.join(_read_parts()).encode()).hexdigest()[:16]}"


def operation(name: str, blob: bytes | str = b"", /, **options: Any) -> Command:
    function = f"{_name()}_intake" if name in _INTAKE and not options.get("is_on_record") else _name()
    return ("FCALL", function, 0, name, to_json(present(**options)), blob)


def batch(operations: Sequence[Command]) -> Command:
    """One command for several uses of one operation. With two or more, its reply is a list of theirs.

    The list may stop short, and its last item may be a RedisError. Those with no reply have not been run.
    """
    return (*operations[0][:4], *(part for each in operations for part in each[4:]))


def load_function() -> Command:
    """A function is defined once, whereas a script would run all its definitions again at every call."""
    return ("FUNCTION", "LOAD", "REPLACE", f"#!lua name={_name()}\n{source().replace('<name>', _name())}")


def present(**fields: Any) -> dict[str, Any]:
    """The fields that have a value. In Lua a missing field is nil, but JSON's null is true."""
    return {name: value for name, value in fields.items() if value is not None}


def find_refusal(error: Exception) -> ToolcellError | None:
    """The script's own refusal, if that is what the error is."""
    if refusal := re.search(r"TOOLCELL (\w+) (.*);", str(error), re.DOTALL):
        kind, message = _REFUSALS[refusal[1]]
        return kind(message.format(refusal[2]))
    return None
