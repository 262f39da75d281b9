"""One pass over a reply, from marker to marker. `parse` is a stream of one chunk.

Time is linear because text is read again only after a false start, and no new attempt begins inside the text
that a failed one had covered.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from toolcell.formats.family import Means, Rule
from toolcell.formats.grammar import grammar_for
from toolcell.formats.reply import Reply, ToolCall, Tools
from toolcell.formats.scanner import Declined, Malformed, Reading, Scanner

# A model that writes this many is stuck in a loop, and each is far slower to read than plain text.
MAX_BROKEN_CALLS = 100
MAX_FALSE_STARTS = 20_000

_CUT_OFF = "it was cut off"
_FENCE = "```"


class _Evidence(IntEnum):
    """How surely a marker shows the format, from the weakest up."""

    NONE = auto()
    GENERIC = auto()
    OWN_MARKER = auto()
    CALL_SYNTAX = auto()


@dataclass(frozen=True)
class Parsed:
    calls: list[ToolCall]
    content: str
    """The text outside markup and reasoning, up to any broken call."""
    reasoning: str
    problem: str | None
    """Why a call could not be read, in words for the model."""
    format: str | None

    @property
    def malformed(self) -> bool:
        return self.problem is not None


@dataclass(frozen=True)
class Delta:
    """The text that one chunk made safe to show."""

    content: str
    reasoning: str


class StreamParser:
    """Give it each chunk with `feed`, then `close` it and read `result`.

    Calls are known only at the end, since a later marker can show that they were drafts.
    """

    def __init__(
        self, tools: Tools | None = None, format: str | None = None, starts_in_reasoning: bool = False
    ) -> None:
        self._grammar = grammar_for(format)
        self._scan = Scanner()
        self._reply = Reply(tools, starts_in_reasoning, self._grammar.looks_back)
        self._reply.format = format
        self._evidence = _Evidence.NONE
        self._in_code = False
        self._broken_calls = 0
        self._false_starts = 0
        self._tried_up_to = {"text": 0, "reasoning": 0}
        self._reading = self._read()

    def feed(self, chunk: str) -> Delta:
        if not self._reply.ended:
            self._scan.feed(chunk)
        return self._advance()

    def close(self) -> Delta:
        self._scan.closed = True
        return self._advance()

    @property
    def ended(self) -> bool:
        """The model's reply is over, and further chunks will be ignored."""
        return self._reply.ended

    @property
    def result(self) -> Parsed:
        reply = self._reply
        if not reply.ended:
            raise ValueError("The reply may go on. Call close() before reading the result.")
        return Parsed(
            reply.calls, reply.content.since(0), reply.reasoning.since(0), reply.problem, reply.format
        )

    @property
    def text_after_calls(self) -> str:
        return self._reply.content.since(self._reply.last_call_at)

    def _advance(self) -> Delta:
        next(self._reading, None)
        self._reply.release(hold_last_word=not self._reply.ended)
        return Delta(self._reply.content.take_new(), self._reply.reasoning.take_new())

    def _read(self) -> Reading[None]:
        scan, reply, grammar = self._scan, self._reply, self._grammar
        while not reply.ended:
            sure_only = reply.in_reasoning or reply.muted or reply.is_quoting
            sure_only |= self._false_starts >= MAX_FALSE_STARTS
            marker = yield from scan.pour(grammar.sure_markers if sure_only else grammar.markers, self._write)
            if not marker:
                break
            means = grammar.rules[marker][0][0].means
            if means == Means.MAYBE_CALL:
                yield from self._try_unmarked(marker)
            elif (yield from self._is_quoted(marker)):
                reply.write(marker)
            elif means == Means.CALL and reply.in_reasoning:
                yield from self._try_draft(marker)
            else:
                yield from self._obey(marker)
                reply.release()
        reply.finish()

    def _write(self, text: str) -> None:
        is_cut_marker = self._scan.closed and text[0] in "<[" and text in self._grammar.markers.beginnings
        if not (is_cut_marker and self._reply.follows_call):
            self._reply.write(text)

    def _is_quoted(self, marker: str) -> Reading[bool]:
        """Whether the marker is alone in backticks, where the model mentions it and does not use it."""
        scan = self._scan
        return scan.before(marker) == "`" != scan.before("`" + marker) and (yield from scan.peek()) == "`"

    def _obey(self, marker: str) -> Reading[None]:
        start = self._scan.position
        try:
            yield from self._apply(marker)
        except Declined:
            self._reject("it is in no known form")
            self._scan.seek(start)
        except Malformed as error:
            self._reject(str(error))

    def _try_unmarked(self, marker: str) -> Reading[None]:
        scan, start = self._scan, self._scan.position
        is_code = self._in_code or scan.before(marker) == "`"
        if not is_code and start - len(marker) >= self._tried_up_to["text"]:
            try:
                return (yield from self._apply(marker))
            except Malformed as error:
                return self._reject(str(error))
            except Declined:
                self._tried_up_to["text"] = scan.position
        self._in_code ^= marker == _FENCE
        self._give_up(marker, start)

    def _try_draft(self, marker: str) -> Reading[None]:
        """A call in reasoning may be unfinished, and must not then consume the block's closing marker."""
        scan, start = self._scan, self._scan.position
        if start - len(marker) >= self._tried_up_to["reasoning"] and self._false_starts < MAX_FALSE_STARTS:
            try:
                return (yield from self._apply(marker))
            except (Declined, Malformed):
                self._tried_up_to["reasoning"] = scan.position
                self._reply.broken_draft = _CUT_OFF if scan.exhausted else None
        self._give_up(marker, start)

    def _give_up(self, marker: str, start: int) -> None:
        self._false_starts += 1
        self._scan.seek(start)
        self._reply.write(marker)

    def _reject(self, reason: str) -> None:
        self._reply.reject(_CUT_OFF if self._scan.exhausted else reason)
        self._broken_calls += 1
        self._reply.ended |= self._broken_calls >= MAX_BROKEN_CALLS

    def _apply(self, marker: str) -> Reading[None]:
        """Follow the first rule that takes the marker. If none does, stop at the furthest point read."""
        scan = self._scan
        start = furthest = scan.position
        for rule, family in self._grammar.rules[marker]:
            try:
                if rule.read:
                    yield from rule.read(scan, self._reply)
                else:
                    self._act(rule)
            except Declined:
                furthest = max(furthest, scan.position)
                scan.seek(start)
                continue
            except Malformed:
                self._identify(rule, family)
                raise
            return self._identify(rule, family)
        scan.seek(furthest)
        raise Declined

    def _act(self, rule: Rule) -> None:
        reply = self._reply
        match rule.means:
            case Means.END | Means.RESULT:
                reply.ended = True
            case Means.OWN_HEADER:
                reply.ended = not reply.is_blank
            case Means.REASONING:
                reply.begin_reasoning()
            case Means.REASONING_END:
                reply.end_unopened_reasoning()

    def _identify(self, rule: Rule, family: str) -> None:
        """Guess the format from the strongest evidence so far."""
        evidence = _Evidence.CALL_SYNTAX if rule.read else _Evidence.OWN_MARKER
        if rule.is_generic or family == "standard":
            evidence = _Evidence.GENERIC
        if evidence > self._evidence or evidence == self._evidence == _Evidence.GENERIC:
            self._evidence, self._reply.format = evidence, family


def parse(
    text: str, tools: Tools | None = None, format: str | None = None, starts_in_reasoning: bool = False
) -> Parsed:
    """Split a model's reply into calls and text. Without a `format`, its markers decide."""
    return _read_whole(text, StreamParser(tools, format, starts_in_reasoning)).result


def detect_format(text: str) -> str | None:
    """The format whose markers the text has, if any."""
    return parse(text).format


def strip_markup(text: str, tools: Tools | None = None, format: str | None = None) -> str:
    """The text for a person: no calls, reasoning, markers or invented messages."""
    return parse(text, tools, format).content


def text_after_tool_calls(text: str, tools: Tools | None = None, format: str | None = None) -> str:
    """What the model said after its last call, or all that it said if it made none."""
    return _read_whole(text, StreamParser(tools, format)).text_after_calls


def _read_whole(text: str, parser: StreamParser) -> StreamParser:
    parser.feed(text)
    parser.close()
    return parser
