"""Which of Redis's errors pass with time, and what to do about each of the others."""

import re

from redis import exceptions

from toolcell_proto.errors import BusyError, ToolcellError, UnavailableError
from toolcell_runtime.ledger.script import BUSY, UnreachableError, find_refusal
from toolcell_runtime.ledger.sentinel import SentinelRefusedError

ACL_ADVICE = "docs/deploying.md gives the ACL that toolcell needs."
IS_CLUSTER = "is a cluster, which toolcell cannot use. Use one primary, with any number of replicas."
IS_SENTINEL = "is a Sentinel. Write its URL as redis+sentinel://:PASSWORD@HOST:26379/SERVICE."
IS_REPLICA = "is a replica. Put its primary in TOOLCELL_REDIS_URL, or its Sentinels"

# By the first word of the error. Redis gives these while it starts, fails over or is in trouble.
_PASSING = {
    "BUSY": "is running a long script. Wait, or end the script with SCRIPT KILL or FUNCTION KILL",
    "LOADING": "is still loading its data. Wait for it",
    "MASTERDOWN": IS_REPLICA,
    "MISCONF": "cannot write to its disk. Its log says why",
    "NOREPLICAS": "has fewer replicas than its min-replicas-to-write. Start them, or lower that",
    "READONLY": IS_REPLICA,
    "UNBLOCKED": "is failing over. Try again",
}
# By a pattern in the error. The wording differs between versions, and inside Lua.
_LASTING = {
    r"^(WRONGPASS|NOAUTH)|\bAUTH\b|invalid password": (
        "refused the password. Check TOOLCELL_REDIS_URL, and that each replica has the user too."
    ),
    r"^(NOPERM|ERR).*(access|permissions).* keys?\b": (
        f"keeps this user from toolcell's keys. Allow it ~toolcell:*; {ACL_ADVICE}"
    ),
    r"^(NOPERM|ERR).*(can't publish|permissions.* channels?\b)": (
        f"keeps this user from toolcell's channels. Allow it &toolcell:*; {ACL_ADVICE}"
    ),
    r"^NOPERM|can't run this command|ACL failure": (
        f"does not let this user run a command ({{error}}). `ACL LOG` names it, and {ACL_ADVICE}"
    ),
    r"^(MOVED|ASK|CLUSTERDOWN|CROSSSLOT)": IS_CLUSTER,
    r"unknown command .(FCALL|FUNCTION)": "has no functions. toolcell needs Redis 7 or later, or Valkey.",
}


class UnconfirmedError(exceptions.TimeoutError):
    """The primary has answered, but a failover could still undo what it did."""


def is_passing(error: BaseException) -> bool:
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return not isinstance(error, exceptions.AuthenticationError)
    return isinstance(error, exceptions.RedisError) and code_of(error) in _PASSING


def code_of(error: exceptions.RedisError) -> str:
    if "cannot be used with replica" in str(error):  # WAIT's own way to say it.
        return "READONLY"
    return str(error.status_code or "")


def explain(error: exceptions.RedisError, address: str) -> ToolcellError:
    if refusal := find_refusal(error):
        return refusal
    if isinstance(error, exceptions.OutOfMemoryError):
        return BusyError(BUSY)
    return (UnreachableError if is_passing(error) else UnavailableError)(describe(error, address))


def describe(error: exceptions.RedisError, address: str) -> str:
    if isinstance(error, SentinelRefusedError):
        return f"Redis at {address} {error}"
    if isinstance(error, UnconfirmedError):
        return f"Redis at {address} is waiting for a replica that does not answer. Check it, or try again."
    if (code := code_of(error)) in _PASSING:
        return f"Redis at {address} {_PASSING[code]} ({code})."
    if is_passing(error):
        return (
            f"Cannot reach Redis at {address} ({error}). If it is not restarting or failing over, start it "
            "or correct TOOLCELL_REDIS_URL; with that unset, toolcell starts its own."
        )
    found = (text for pattern, text in _LASTING.items() if re.search(pattern, f"{code} {error}"))
    return f"Redis at {address} {next(found, 'refused a command: {error}').format(error=error)}"
