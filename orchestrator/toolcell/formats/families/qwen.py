"""Qwen3-Coder and Qwen3.5: `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""

from collections.abc import Callable
from typing import Any

from toolcell.formats.families import llama
from toolcell.formats.family import Family, Means, Rule
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Markers, Reading, Scanner
from toolcell.formats.tagged_values import read_label

_PARAMETER = "<parameter="
_AFTER_VALUE = (_PARAMETER, "</function>", "</tool_call>")
_VALUE_ENDS = Markers("</parameter>", _PARAMETER, "</function>")


def _read_wrapper(scan: Scanner, reply: Reply) -> Reading[None]:
    if not (yield from scan.sees("<function=")):
        raise Declined
    yield from scan.next_visible()


def _read_function(scan: Scanner, reply: Reply) -> Reading[None]:
    name = yield from read_label(scan, ">")
    if (yield from scan.sees("{")):
        raise Declined
    schema = reply.schema(name)
    arguments: dict[str, Any] = {}

    def is_awaited(other: str) -> bool:
        return other not in arguments and (schema.declares(other) or not reply.offers(name))

    while (yield from scan.expect(*_AFTER_VALUE)) == _PARAMETER:
        key = yield from read_label(scan, ">")
        arguments[key] = None
        text = yield from _read_value(scan, is_awaited)
        arguments[key] = schema.child(key).convert(text, guess=schema.declares(key))
    reply.call(name, arguments)
    yield from scan.accept("</tool_call>")


def _read_value(scan: Scanner, is_awaited: Callable[[str], bool]) -> Reading[str]:
    """A value may quote any tag, and a model may forget `</parameter>`. What follows the tag decides."""
    pieces, passed_end = [], False
    is_inline = (yield from scan.peek()) not in "\r\n"  # Otherwise the model puts each tag on its own line.
    while True:
        text, tag = yield from scan.until(_VALUE_ENDS)
        pieces.append(text)
        after_tag = scan.position
        if tag == "</parameter>":
            if (yield from scan.sees(*_AFTER_VALUE)):
                return _without_line_breaks("".join(pieces))
        elif tag == _PARAMETER and passed_end and "<function=" in text:  # It is the next call's.
            raise Malformed("</parameter> was expected")
        elif (is_inline or text.endswith("\n")) and (
            yield from _opens(scan, is_awaited) if tag == _PARAMETER else _ends_call(scan)
        ):
            scan.seek(after_tag - len(tag))
            return _without_line_breaks("".join(pieces))
        passed_end |= tag == "</function>"
        scan.seek(after_tag)
        pieces.append(tag)


def _without_line_breaks(text: str) -> str:
    """One line break at each end belongs to the tags. The first shows whether the model writes CRLF."""
    line_break = "\r\n" if text.startswith("\r\n") else "\n"
    return text.removeprefix(line_break).removesuffix(line_break)


def _opens(scan: Scanner, is_awaited: Callable[[str], bool]) -> Reading[bool]:
    try:
        return is_awaited((yield from read_label(scan, ">")))
    except Malformed:
        return False


def _ends_call(scan: Scanner) -> Reading[bool]:
    if not (yield from scan.accept("</tool_call>")):
        return False
    return not (yield from scan.next_visible()) or bool((yield from scan.take("<tool_call>", "<|im_end|>")))


CALLS = (Rule("<tool_call>", Means.CALL, _read_wrapper), Rule("<function=", Means.CALL, _read_function))

FAMILY = Family(
    name="qwen",
    file_names=r"qwen[-_ ]?3[-_ ]?coder|qwen[-_ ]?3[._][5-9](?![0-9]*b)",
    rules=CALLS,
    borrowed=llama.TAGGED_CALLS,
    inner_markers=(_PARAMETER, "</parameter>", "</function>"),
)
