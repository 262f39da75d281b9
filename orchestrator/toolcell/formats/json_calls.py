"""Calls written as `{"name": ..., "arguments": ...}`, which most families use in some wrapping."""

from typing import Any

from toolcell.formats.literals import Json, read_literal
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Reading, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CALL_KEYS = {"name", "type", "id", "index", *_ARGUMENT_KEYS}


def read_marked_calls(scan: Scanner, reply: Reply, notation: type[Json] = Json) -> Reading[None]:
    """Objects, or arrays of them, after a marker that promised calls."""
    if not (yield from scan.sees("{", "[")):
        raise Declined
    while True:
        calls = [_as_call(item) for item in _items((yield from notation(scan).value()))]
        more = yield from _passes_separator(scan)
        if not more:
            yield from refuse_leftovers(scan)
        for name, arguments in calls:
            reply.call(name, arguments)
        if not more:
            return


def read_unmarked_calls(scan: Scanner, reply: Reply) -> Reading[None]:
    """An object or array in plain text. It is a call only if it has arguments and names an offered tool."""
    if not (yield from scan.sees("{", "[")):
        raise Declined
    notation = Json(scan)
    try:
        items = _items((yield from notation.value()))
    except Malformed:
        if any(_was_becoming_call(begun, reply, scan.exhausted) for begun in notation.objects[:1]):
            raise
        raise Declined from None
    try:
        calls = [_as_call(item, strictly=True) for item in items]
    except Malformed:
        raise Declined from None
    if not any(reply.may_offer(name) for name, _ in calls):
        raise Declined
    for name, arguments in calls:
        reply.call(name, arguments)
    yield from _passes_separator(scan)


def read_arguments(scan: Scanner) -> Reading[dict[str, Any]]:
    """The object after a tool's name."""
    arguments = yield from Json(scan).object()
    yield from refuse_leftovers(scan)
    return arguments


def refuse_leftovers(scan: Scanner) -> Reading[None]:
    """Refuse a call that an extra brace has closed early, since it would lack some of its arguments."""
    if (yield from scan.sees("}", ', "', ',"')):
        raise Malformed("its braces do not match")


def _passes_separator(scan: Scanner) -> Reading[bool]:
    """Whether another object follows. A semicolon after the last is read too."""
    yield from scan.accept(";")
    start = scan.position
    yield from scan.accept(",")
    if (yield from scan.sees("{")):
        return True
    scan.seek(start)
    return False


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict) and value.keys() == {"tool_calls"}:
        value = value["tool_calls"]
    return value if isinstance(value, list) else [value]


def _as_call(item: Any, *, strictly: bool = False) -> tuple[str, dict[str, Any]]:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str) or not item["name"]:
        raise Malformed('it has no "name"')
    key = next((key for key in _ARGUMENT_KEYS if key in item), "")
    # Other keys are arguments in the wrong place or, in plain text, the parts of a tool's definition.
    if (strictly or not key) and item.keys() - _CALL_KEYS:
        raise Malformed('its arguments belong in "arguments"')
    arguments = item.get(key)
    if not strictly and arguments in (None, ""):
        return item["name"], {}
    if isinstance(arguments, str):
        arguments = read_literal(arguments, Json)
    if not isinstance(arguments, dict):
        raise Malformed('its "arguments" are not an object')
    return item["name"], arguments


def _was_becoming_call(begun: dict[str, Any], reply: Reply, is_cut_off: bool) -> bool:
    name = begun.get("name")
    if not isinstance(name, str) or begun.keys() - _CALL_KEYS:
        return False
    has_arguments = any(isinstance(begun.get(key), dict) for key in _ARGUMENT_KEYS)
    return (has_arguments and reply.may_offer(name)) or (is_cut_off and reply.offers(name))
