"""Calls written as `[name(key=literal), ...]`."""

from typing import Any

from toolcell.formats.family import Means, Rule
from toolcell.formats.literals import Python
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Reading, Scanner

Calls = list[tuple[str, dict[str, Any]]]


def read_call(scan: Scanner) -> Reading[tuple[str, dict[str, Any]]]:
    name = yield from scan.name()
    if not name or not (yield from scan.take("(")):
        raise Malformed("name(key=value) was expected")
    return name, (yield from Python(scan).keywords())


def read_call_list(scan: Scanner) -> Reading[Calls]:
    """The calls after an opening bracket, and the closing one."""
    calls: Calls = []
    while (yield from Python(scan).continues("]", bool(calls))):
        calls.append((yield from read_call(scan)))
    return calls


def _read_unmarked_list(scan: Scanner, reply: Reply) -> Reading[None]:
    start, previous = scan.position, scan.before("[")
    name = yield from scan.name()
    if previous.isalnum() or not name or (yield from scan.peek()) != "(":  # A subscript, or prose.
        raise Declined
    scan.seek(start)
    try:
        calls = yield from read_call_list(scan)
    except Malformed:
        if reply.offers(name) or (reply.may_offer(name) and reply.is_blank and scan.exhausted):
            raise
        raise Declined from None
    is_link = (yield from scan.peek()) == "("
    if is_link or not any(reply.may_offer(name) for name, _ in calls):
        raise Declined
    for name, arguments in calls:
        reply.call(name, arguments)


UNMARKED_LIST = Rule("[", Means.MAYBE_CALL, _read_unmarked_list, is_generic=True)
