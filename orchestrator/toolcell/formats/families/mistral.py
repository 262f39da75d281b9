"""Mistral: `[TOOL_CALLS]NAME[ARGS]{...}`, and in older models `[TOOL_CALLS][{"name": ...}, ...]`."""

import re

from toolcell.formats.family import Family, Means, Rule, rules
from toolcell.formats.json_calls import read_arguments, read_marked_calls
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Reading, Scanner

_PLAIN_TEXT = re.compile(r"[^<\[\n]*")


def _read_calls(scan: Scanner, reply: Reply) -> Reading[None]:
    name = yield from scan.name()
    if not name:
        return (yield from read_marked_calls(scan, reply))
    while True:
        if (yield from scan.accept("[CALL_ID]")):
            yield from scan.name()
        yield from scan.accept("[ARGS]")
        reply.call(name, (yield from read_arguments(scan)))
        end = scan.position
        name = yield from scan.name()  # The marker is not always repeated.
        if not (reply.may_offer(name) and (yield from scan.sees("[ARGS]", '{"'))):
            return scan.seek(end)


def _read_start(scan: Scanner, reply: Reply) -> Reading[None]:
    """`<s>` begins a reply, or else it is HTML's strike-through, whose `</s>` ends nothing."""
    if reply.is_blank:
        return
    struck = yield from scan.span(_PLAIN_TEXT)
    reply.write("<s>" + struck + (yield from scan.take("</s>")))


FAMILY = Family(
    name="mistral",
    file_names=r"(?:mi[sx]|dev|mini|magi|code|pix|vox)s?tral",
    rules=(
        Rule("[TOOL_CALLS]", Means.CALL, _read_calls),
        Rule("[/TOOL_CALLS]", Means.NOTHING),
        Rule("[THINK]", Means.REASONING),
        Rule("[/THINK]", Means.REASONING_END),
        Rule("<s>", Means.STRUCTURE, _read_start, is_generic=True),
        *rules(Means.END, "</s>", "[INST]", "[TOOL_RESULTS]"),
    ),
    inner_markers=(
        "[ARGS]",
        "[CALL_ID]",
        "[/INST]",
        "[/TOOL_RESULTS]",
        "[SYSTEM_PROMPT]",
        "[AVAILABLE_TOOLS]",
    ),
)
