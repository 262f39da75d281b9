"""What has been made of a model's reply so far: its text, its reasoning and its calls."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolcell.formats.guard import unguard
from toolcell.formats.schemas import Schema

Tools = Iterable[Mapping[str, Any]]

_LAST_WORD_REVERSED = re.compile(r"\s{0,8}[A-Za-z0-9_.-]{0,140}")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Transcript:
    """Text that is given out as it comes, without the white space at its two ends."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._space: list[str] = []
        self._given = 0

    def add(self, text: str) -> None:
        if visible := text.rstrip():
            self.pieces.append("".join(self._space) + visible if self.pieces else visible.lstrip())
            self._space.clear()
        self._space.append(text[len(visible) :])

    def take_new(self) -> str:
        start, self._given = self._given, len(self.pieces)
        return "".join(self.pieces[start:])

    def since(self, piece: int) -> str:
        return "".join(self.pieces[piece:]).lstrip()


class Reply:
    def __init__(self, tools: Tools | None, in_reasoning: bool, looks_back: bool) -> None:
        functions = [tool.get("function", tool) for tool in tools or ()]
        self._schemas = {
            function["name"]: Schema(function.get("parameters"), function.get("parameters"))
            for function in functions
        }
        self.knows_tools = tools is not None
        self.content = Transcript()
        self.reasoning = Transcript()
        self.calls: list[ToolCall] = []
        self.problem: str | None = None
        self.format: str | None = None
        self.in_reasoning = in_reasoning
        self.is_blank = True
        """There has been neither text nor a call."""
        self.follows_call = False
        self.is_quoting = False
        """It has repeated guarded text, so only calls with a marker count from here on."""
        self.muted = False
        """Further text is dropped. It is the rest of a broken call, or it discusses an invented result."""
        self.ended = False
        self.last_call_at = 0
        """The number of pieces of content before the last call."""
        self.broken_draft: str | None = None
        """Why the last call in an open block of reasoning could not be read."""
        self._drafts: list[ToolCall] = []
        self._has_reasoned = in_reasoning
        self._looks_back = looks_back
        self._unreleased: list[str] = []

    def offers(self, name: str) -> bool:
        return name in self._schemas

    def may_offer(self, name: str) -> bool:
        return bool(name) and (self.offers(name) or not self.knows_tools)

    def schema(self, name: str) -> Schema:
        return self._schemas.get(name) or Schema(None)

    def write(self, text: str) -> None:
        if not text.isspace():
            self.follows_call = False
            self.is_blank &= self.in_reasoning
            self._drafts.clear()  # The model went on thinking, so it had not settled on those.
        if self.in_reasoning:
            self.reasoning.add(text)
        elif not self.muted:
            self._unreleased.append(text)

    def call(self, name: str, arguments: dict[str, Any]) -> None:
        (self._drafts if self.in_reasoning else self.calls).append(ToolCall(name, unguard(arguments)))
        self.release()
        self.last_call_at = len(self.content.pieces)
        self.follows_call = True
        self.is_blank &= self.in_reasoning

    def reject(self, reason: str) -> None:
        self.problem = self.problem or reason
        self.muted = True

    def take_last_word(self) -> str:
        """Withdraw the word just written: the marker after it shows that it was a tool's name."""
        text = "".join(self._unreleased)
        match = _LAST_WORD_REVERSED.match(text[:-150:-1])
        start = len(text) - (match.end() if match else 0)
        self.content.add(text[:start])
        self._unreleased.clear()
        return text[start:]

    def release(self, *, hold_last_word: bool = False) -> None:
        """Let the text so far be shown. Its last word could yet turn out to be a name, in some formats."""
        if self._looks_back and hold_last_word:
            self._unreleased.append(self.take_last_word())
        elif self._unreleased:
            self.content.add("".join(self._unreleased))
            self._unreleased.clear()

    def begin_reasoning(self) -> None:
        self.in_reasoning = self._has_reasoned = True

    def end_reasoning(self) -> None:
        """Calls inside a closed block were only drafts."""
        self.in_reasoning = False
        self.broken_draft = None
        self._drafts.clear()

    def end_unopened_reasoning(self) -> None:
        """A closing marker with no opening one: the prompt had opened it, so all so far was reasoning."""
        if not self._has_reasoned:
            self.release()
            self.reasoning.add(self.content.since(0))
            self.content, self.calls, self.problem = Transcript(), [], None
            self.last_call_at, self.is_blank, self.muted = 0, True, False
            self._has_reasoned = True
        self.end_reasoning()

    def finish(self) -> None:
        """A call at the end of a block of reasoning that was never closed is no draft, and counts."""
        self.release()
        self.calls += self._drafts
        if self.broken_draft:
            self.reject(self.broken_draft)
        self.ended = True
