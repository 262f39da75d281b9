"""Gemma 4 and FunctionGemma: `<|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:1}<tool_call|>`."""

import re
from functools import partial
from typing import Any

from toolcell.formats.families import gemma3
from toolcell.formats.family import Family, Means, Rule, rules
from toolcell.formats.literals import Python
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Markers, Reading, Scanner
from toolcell.formats.schemas import Schema

_QUOTE = '<|"|>'
_DAMAGED_QUOTES = ('<">', "<|>")
_STRING_ENDS = {
    _QUOTE: Markers(_QUOTE),
    "<escape>": Markers("<escape>"),
    **dict.fromkeys(_DAMAGED_QUOTES, Markers(_QUOTE, *_DAMAGED_QUOTES)),
}
_CALL_ENDS = ("<tool_call|>", "<toolcall|>", "<end_function_call>")
_BARE_KEY = re.compile(r"[^:,{}<\n]*")
_BARE_WORD = re.compile(r"[^\s,{}\[\]<]*")
_BARE_WORDS = re.compile(r"[^\n,{}\[\]<]*")
_UP_TO_QUOTE = re.compile(r"[^<}]*")


class _Bare(str):
    """A value without quotes: a number or a constant, unless the schema wants text."""


class _Notation(Python):
    def continues(self, closer: str, after_item: bool) -> Reading[bool]:
        yield from self.scan.accept(",")  # Models leave commas out.
        if (
            closer == "}"
            and len(self.objects) == 1
            and after_item
            and (yield from self.scan.sees(*_CALL_ENDS))
        ):
            return False  # They leave out the last brace too.
        return (yield from super().continues(closer, after_item=False))

    def key(self, separator: str) -> Reading[str]:
        first = yield from self.scan.next_visible()
        if first in ("<", '"', "'"):
            return str((yield from self.scalar(first)))
        if key := (yield from self.scan.span(_BARE_KEY)):
            return key.rstrip()
        raise Malformed("a key was expected")

    def scalar(self, first: str) -> Reading[Any]:
        if first == "<":
            quote = yield from self.scan.expect(*_STRING_ENDS)
            return (yield from self.scan.until(_STRING_ENDS[quote]))[0]
        if first in ('"', "'"):
            text = yield from super().scalar(first)
            yield from self.scan.take(_QUOTE)  # Models close a string in both ways at once.
            return text
        word = yield from self.scan.span(_BARE_WORD)
        if not word:
            raise Malformed("a value was expected")
        if word not in self.constants and not self.numbers.fullmatch(word):
            word += yield from self.scan.span(_BARE_WORDS)
        return None if word in ("null", "None") else _Bare(word.rstrip())


def _typed(value: Any, schema: Schema) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item, schema.child(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, schema.child(index)) for index, item in enumerate(value)]
    if isinstance(value, _Bare):
        return schema.convert(str(value), guess=True)
    if isinstance(value, str) and "string" not in schema.types:  # FunctionGemma quotes numbers too.
        return schema.convert(value, guess=False)
    return value


def _read_wrapped(scan: Scanner, reply: Reply) -> Reading[None]:
    yield from scan.accept("call:", ":")
    name = yield from scan.name()
    if not name:
        raise Declined
    if (yield from scan.accept("(")):
        arguments = yield from Python(scan).keywords()
    else:
        arguments = yield from _Notation(scan).object()
    if (yield from scan.sees(",", "}")):
        raise Malformed("its braces do not match")
    reply.call(name, _typed(arguments, reply.schema(name)))
    yield from scan.accept(*_CALL_ENDS)


def _read_unwrapped(opener: str, scan: Scanner, reply: Reply) -> Reading[None]:
    if scan.before(opener).isalnum() or (yield from scan.peek()).isspace():
        raise Declined
    name = yield from scan.name()
    is_likely = reply.offers(name) or (opener == "call:" and bool(name))
    if not (is_likely or reply.may_offer(name)) or (yield from scan.peek()) != "{":
        raise Declined
    body = scan.position
    try:
        arguments = yield from _Notation(scan).object()
    except Malformed:
        if reply.offers(name) or (is_likely and scan.exhausted):
            raise
        raise Declined from None
    # A style sheet has `:root{color:red}`, so a colon alone needs Gemma's quotes or an offered tool.
    if not is_likely and not (yield from _has_quotes(scan, body)):
        raise Declined
    reply.call(name, _typed(arguments, reply.schema(name)))


def _has_quotes(scan: Scanner, start: int) -> Reading[bool]:
    end = scan.position
    scan.seek(start)
    yield from scan.span(_UP_TO_QUOTE)
    found = yield from scan.take(*_STRING_ENDS)
    scan.seek(end)
    return bool(found)


def _end_thought(scan: Scanner, reply: Reply) -> Reading[None]:
    """Models also write this marker in answers. So unlike `</think>`, it makes no earlier text reasoning."""
    reply.end_reasoning()
    yield from ()


FAMILY = Family(
    name="gemma",
    file_names=r"(?:function[-_]?)?gemma",
    rules=(
        *rules(Means.CALL, "<|tool_call>", "<start_function_call>", read=_read_wrapped),
        *(Rule(opener, Means.MAYBE_CALL, partial(_read_unwrapped, opener)) for opener in ("call:", ":")),
        *rules(Means.NOTHING, *_CALL_ENDS, "<|toolcall>", _QUOTE, "<tool_response|>"),
        *rules(Means.REASONING, "<|channel>thought", "<|channel>"),
        Rule("<channel|>", Means.STRUCTURE, _end_thought),
        *rules(Means.OWN_HEADER, "<|turn>model", "<turn>model"),
        *rules(Means.END, "<turn|>", "<|tool_response>", "<|turn>", "<start_function_response>"),
    ),
    borrowed=gemma3.ROLES,
    inner_markers=("<escape>",),
)
