"""What the protocols have in common.

Each protocol's module has `check(path, body, sent)`, which raises `Rejected`; `results(body)`, the tool
results in a request; `whole(say)`, a reply as one JSON body; and `stream(whole)`, that body as events.
"""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import uuid4


@dataclass
class Say:
    """A reply in whichever protocol the request came."""

    text: str = ""
    calls: Sequence[tuple[str, dict | str]] = ()
    thinking: str = ""
    ending: str = "stop"
    """`stop`, `length`, `blocked`, or a word of the protocol's own."""
    cut_before: str | None = None
    """End the stream, with no error, before the first event that holds this text."""
    hold_before: str | None = None
    """Stall before the first event that holds this text, until `resume` is set or the client hangs up."""
    resume: threading.Event = field(default_factory=threading.Event)
    hung_up: threading.Event = field(default_factory=threading.Event)


@dataclass
class Raw:
    """A reply as a provider sent it: a JSON body, or the text of an event stream."""

    body: dict | str
    status: int = 200
    headers: dict = field(default_factory=dict)


class Rejected(Exception):
    pass


def http_error(status, message, headers=None, **fields):
    return Raw(
        {"type": "error", "error": {"code": status, "message": message, **fields}}, status, headers or {}
    )


def require(condition, message):
    if not condition:
        raise Rejected(message)


def require_name(name, pattern=r"[A-Za-z0-9_-]{1,64}"):
    require(re.fullmatch(pattern, name), f"The tool name {name!r} does not match {pattern}.")


def require_signatures(body, sent, call_pattern, signature_pattern):
    """A call that comes back must bring the signatures of the reply that it was in."""
    request = json.dumps(body)
    for reply in sent:
        if any(call_id in request for call_id in re.findall(call_pattern, reply)):
            # A stream may sign an item once as it begins and again as it ends.
            signatures = re.findall(signature_pattern, reply)
            require(not signatures or any(one in request for one in signatures), "A signature was lost.")


def new_id(prefix):
    return f"{prefix}_{uuid4().hex}"


def words(text):
    return re.findall(r"\S+\s*|\s+", text)


def argument_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def data(payload):
    return f"data: {json.dumps(payload)}\n\n"


def event(kind, **payload):
    return f"event: {kind}\n{data({'type': kind, **payload})}"
