"""Phi-4: an array of JSON calls after `functools` or `<|tool_call|>`. Phi-3.5 writes what it is asked to."""

from toolcell.formats.families import glm
from toolcell.formats.family import Family, Means, Rule, rules
from toolcell.formats.json_calls import read_marked_calls
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Reading, Scanner

_CALL_ENDS = ("<|/tool_call|>", "<|/tool_calls|>")


def _read_tagged(scan: Scanner, reply: Reply) -> Reading[None]:
    yield from read_marked_calls(scan, reply)
    yield from scan.accept(*_CALL_ENDS, "</tool_call>", "<tool_call|>")


def _read_functools(scan: Scanner, reply: Reply) -> Reading[None]:
    start = scan.position
    if not (yield from scan.accept("[")) or (yield from scan.next_visible()) not in ("{", ""):
        raise Declined
    scan.seek(start)
    yield from read_marked_calls(scan, reply)


FAMILY = Family(
    name="phi",
    file_names=r"(?<![a-z])phi(?![a-z])",
    rules=(
        *rules(Means.CALL, "<|tool_call|>", "<|tool_calls|>", "<|tool_call>", read=_read_tagged),
        Rule("functools", Means.MAYBE_CALL, _read_functools),
        *rules(Means.NOTHING, *_CALL_ENDS),
        *rules(Means.END, "<|end|>", "<|tool_response|>"),
    ),
    borrowed=glm.ROLES,
)
