"""GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from typing import Any

from toolcell.formats.family import Family, Means, Rule, rules
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Markers, Reading, Scanner
from toolcell.formats.tagged_values import read_label, read_raw_value

_KEY = "<arg_key>"
_VALUE_END = Markers("</arg_value>")
# The end of the text is not among these: more arguments might have followed.
_CALL_ENDS = ("</tool_call>", "<|observation|>")


def _read_wrapped(scan: Scanner, reply: Reply) -> Reading[None]:
    name = yield from scan.name()
    if not name:
        raise Declined
    arguments: dict[str, Any] = {}
    while (tag := (yield from scan.expect(_KEY, *_CALL_ENDS))) == _KEY:
        yield from _read_argument(scan, reply, name, arguments, _KEY, *_CALL_ENDS)
    reply.call(name, arguments)
    reply.ended = tag == "<|observation|>"


def _read_unwrapped(scan: Scanner, reply: Reply) -> Reading[None]:
    name = reply.take_last_word().strip()
    if not name:
        raise Malformed("it has no name")
    arguments: dict[str, Any] = {}
    yield from _read_argument(scan, reply, name, arguments)
    while (yield from scan.accept(_KEY)):
        yield from _read_argument(scan, reply, name, arguments)
    end = scan.position
    if (yield from scan.sees("<")):
        error = yield from scan.missing(_KEY)
        if scan.exhausted:
            raise error
    scan.seek(end)
    reply.call(name, arguments)


def _read_argument(
    scan: Scanner, reply: Reply, name: str, arguments: dict[str, Any], *followers: str
) -> Reading[None]:
    key = yield from read_label(scan, "</arg_key>")
    yield from scan.expect("<arg_value>")
    text = yield from read_raw_value(scan, _VALUE_END, *followers)
    arguments[key] = reply.schema(name).child(key).convert(text, guess=True)


ROLES = (Rule("<|assistant|>", Means.OWN_TURN), *rules(Means.END, "<|user|>", "<|system|>"))

FAMILY = Family(
    name="glm",
    file_names=r"glm",
    rules=(
        Rule("<tool_call>", Means.CALL, _read_wrapped),
        Rule(_KEY, Means.CALL, _read_unwrapped, looks_back=True),
        *rules(Means.NOTHING, "</arg_key>", "<arg_value>", "</arg_value>"),
        Rule("<|observation|>", Means.END),
        *ROLES,
    ),
)
