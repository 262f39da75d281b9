"""The ledger's Lua script, and the errors that it and Redis can give."""

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json
from redis import exceptions

from toolcell_proto.errors import KeyClashError, NotFoundError, ToolcellError, UnavailableError, UsageError

# Each part uses only those before it.
_PARTS = """
    base memory scheduler work idempotency sessions jobs rate_limits leases hosting roles clients
    mailboxes stacks upgrade main
""".split()  # noqa: SIM905

Command = tuple[str | bytes | int | float, ...]


class MissingBundleError(NotFoundError):
    """The bundle has expired, and whoever still has its bytes can store it again."""


class UnreachableError(UnavailableError):
    """Redis did not answer, so what was sent may or may not have been done."""


class InDoubtError(UnavailableError):
    """A submission went unanswered, so long ago that its record would have expired."""


BUNDLE_EXPIRED = "The toolset's code has expired from Redis. Load the toolset again."
_FULL = "Redis is near its memory limit, so new work is refused. Let jobs finish, or raise its maxmemory."
_REFUSALS: dict[str, tuple[type[ToolcellError], str]] = {
    "behind_parent": (UsageError, "A call cannot wait for the workspace or session that its parent holds."),
    "full": (UnavailableError, _FULL),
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
    "no_job": (NotFoundError, "There is no job {}. It may have expired; `toolcell jobs` lists the rest."),
    "no_parent": (NotFoundError, "The call that made this one has ended."),
    "no_session": (
        NotFoundError,
        "There is no session {}. It was closed, or has reached the end of its life.",
    ),
    "no_workspace": (NotFoundError, "The workspace does not exist. It may have expired; make a new one."),
    "not_pending": (UsageError, "Call {} is not waiting for a decision. It may have been decided already."),
    "unfinished": (UsageError, "Job {} has not finished. Wait for its result before continuing it."),
}


def key(*parts: str) -> str:
    return ":".join(("toolcell", *parts))


@cache
def source() -> str:
    return "\n".join((files(__package__) / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS)


@cache
def _name() -> str:
    """Each version of the source has its own, so processes of two versions do not replace each other's."""
    return f"toolcell_{hashlib.sha256(source().encode()).hexdigest()[:16]}"


def operation(name: str, blob: bytes | str = b"", /, **options: Any) -> Command:
    return ("FCALL", _name(), 0, name, to_json(present(**options)), blob)


def load_function() -> Command:
    """A function is defined once, whereas a script would run all its definitions again at every call."""
    return ("FUNCTION", "LOAD", "REPLACE", f"#!lua name={_name()}\n{source().replace('<name>', _name())}")


def present(**fields: Any) -> dict[str, Any]:
    """The fields that have a value. In Lua a missing field is nil, but JSON's null is true."""
    return {name: value for name, value in fields.items() if value is not None}


def explain(error: exceptions.RedisError, url: str) -> ToolcellError:
    if refusal := re.search(r"TOOLCELL (\w+) (.*);", str(error), re.DOTALL):
        kind, message = _REFUSALS[refusal[1]]
        return kind(message.format(refusal[2]))
    if isinstance(error, exceptions.OutOfMemoryError):
        return UnavailableError(_FULL)
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2] or parts.path
    if isinstance(error, exceptions.AuthenticationError):
        return UnavailableError(f"Redis at {address} refused the password. Check TOOLCELL_REDIS_URL.")
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return UnreachableError(
            f"Cannot reach Redis at {address} ({error}). Start it or correct TOOLCELL_REDIS_URL; "
            "with that unset, toolcell starts its own."
        )
    return UnavailableError(
        f"Redis at {address} refused a command: {error}. toolcell needs Redis 7 or later."
    )
