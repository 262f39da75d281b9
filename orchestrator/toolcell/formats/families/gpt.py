"""GPT-OSS (harmony): a series of messages, each `HEADER<|message|>BODY`. A recipient makes one a call."""

import re
from functools import partial

from toolcell.formats.family import Family, Means, Rule, rules
from toolcell.formats.json_calls import read_arguments
from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Declined, Malformed, Markers, Reading, Scanner

_HEADER_END = Markers("<|message|>", "<|end|>", "<|call|>", "<|return|>")
_BODY_END = Markers("<|end|>", "<|start|>", "<|channel|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ROLE = re.compile(r"<\|start\|>\s*([^\s<]+)")


def _read_message(opener: str, scan: Scanner, reply: Reply) -> Reading[None]:
    pieces = [opener]
    end = yield from scan.pour(_HEADER_END, pieces.append)
    header = "".join(pieces)
    role, addressed = _ROLE.match(header), _RECIPIENT.search(header)
    recipient = addressed[1] if addressed and addressed[1] != "assistant" else ""
    reply.end_reasoning()
    if role and role[1] != "assistant":
        reply.ended = True
    elif end != "<|message|>":
        if recipient:
            raise Malformed("<|message|> was expected")
    elif recipient.startswith("functions.") or reply.offers(recipient):
        yield from _read_call(scan, reply, recipient.removeprefix("functions."))
    else:
        # Any other recipient is a built-in tool, which is not ours to run.
        _, has_channel, channel = header.rpartition("<|channel|>")
        is_hidden = recipient or (has_channel and not channel.lstrip().startswith(("final", "commentary")))
        write = reply.reasoning.add if is_hidden else reply.write
        end = yield from scan.pour(_BODY_END, write)
        scan.seek(scan.position - len(end))
        write("\n")


def _read_call(scan: Scanner, reply: Reply, name: str) -> Reading[None]:
    if not name:
        raise Malformed("it has no name")
    has_no_body = yield from scan.sees("<|call|>")
    reply.call(name, {} if has_no_body else (yield from read_arguments(scan)))
    start = scan.position
    # A model that does not stop here may make more calls. Its text is dropped, since it has seen no result.
    if (yield from scan.accept("<|call|>")) and (yield from scan.sees("<|start|>assistant", "<|channel|>")):
        reply.muted = True
    else:
        scan.seek(start)


def _read_first_header(scan: Scanner, reply: Reply) -> Reading[None]:
    """The prompt supplied `<|start|>assistant`, so a reply may begin at its recipient."""
    start = scan.position
    name = yield from scan.name()
    is_header = name.startswith("functions.") or (yield from scan.sees("<|"))
    if not (reply.is_blank and is_header):
        raise Declined
    scan.seek(start)
    yield from _read_message("to=", scan, reply)


def _read_short_call(scan: Scanner, reply: Reply) -> Reading[None]:
    """`.NAME <|message|>{...}`: what is left of a header when a server drops its start."""
    before, dot, name = reply.take_last_word().rstrip().partition(".")
    if not dot:
        raise Malformed("it has no name")
    if before and before != "functions":
        reply.write(before)
    yield from _read_call(scan, reply, name.lstrip("."))


def _end_message(scan: Scanner, reply: Reply) -> Reading[None]:
    """Declines unless the reply is in this format, since for Phi the same marker ends the whole reply."""
    if reply.format != "gpt" and not (yield from scan.sees("<|start|>", "<|channel|>")):
        raise Declined
    reply.end_reasoning()


FAMILY = Family(
    name="gpt",
    file_names=r"gpt[-_ ]?oss",
    rules=(
        *(
            Rule(start, Means.STRUCTURE, partial(_read_message, start))
            for start in ("<|start|>", "<|channel|>")
        ),
        Rule("to=", Means.MAYBE_CALL, _read_first_header),
        Rule("<|message|>", Means.CALL, _read_short_call, looks_back=True),
        Rule("<|end|>", Means.STRUCTURE, _end_message),
        Rule("<|constrain|>", Means.NOTHING),
        *rules(Means.END, "<|call|>", "<|return|>"),
    ),
)
