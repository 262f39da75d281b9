"""A chat template, and what it can express.

A template silently drops what it does not support. So each is first tried on small conversations. Whatever
it drops from those, such as tool results, is from then on written into the messages that it does render.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from toolcell.formats.family import Means
from toolcell.formats.grammar import grammar_for, special_markers, stop_markers
from toolcell.formats.guard import guard
from toolcell.formats.parser import detect_format
from toolcell.formats.reply import Tools
from toolcell.formats.templates import conversation
from toolcell.formats.templates.conversation import Message
from toolcell.formats.templates.sandbox import TemplateError, compile_template

_TOKEN_SHAPES = re.compile(r"</?[a-z]+(?:_[a-z]+)+>|\[/?[A-Z][A-Z_]{2,}\]|<</?SYS>>")

_EXAMPLE = {"name": "TOOL_NAME", "arguments": {"ARGUMENT_NAME": "ARGUMENT_VALUE"}}
_SYSTEM = {"role": "system", "content": "SYSTEM_TEXT"}
_USER = {"role": "user", "content": "USER_TEXT"}
_ANSWER = {"role": "assistant", "content": "ANSWER_TEXT"}
_CALL = {"role": "assistant", "tool_calls": [_EXAMPLE]}
_TWO_CALLS = {"role": "assistant", "tool_calls": [_EXAMPLE, {"name": "SECOND_NAME"}]}
_RESULT = {"role": "tool", "content": "RESULT_TEXT"}


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self._render = compile_template(source)
        self.is_usable = "USER_TEXT" in self._try(_USER)
        self._lists_tools = "TOOL_NAME" in self._try(_USER, tools=[_EXAMPLE])
        self._has_calls = "ARGUMENT_VALUE" in self._try(_USER, _CALL, _RESULT)
        self._has_results = self._has_calls and "RESULT_TEXT" in self._try(_USER, _CALL, _RESULT)
        self._has_parallel_calls = "SECOND_NAME" in self._try(_USER, _TWO_CALLS, _RESULT, _RESULT)
        self._allows_user_after_result = bool(self._try(_USER, _CALL, _RESULT, _USER))
        # Gemma 4 puts the text of a call's message after its result, and ends the model's message there.
        after_result = self._try(_USER, _CALL | _ANSWER, _RESULT).partition("RESULT_TEXT")[2]
        self._misplaces_preambles = "ANSWER_TEXT" in after_result
        # Mistral Nemo renders the system text only while the user spoke last.
        later = (_CALL, _RESULT) if self._has_results else (_ANSWER, _USER)
        self._has_system = "SYSTEM_TEXT" in self._try(_SYSTEM, _USER, *later)

        reply = self._reply_to_user(_CALL if self._has_calls else _ANSWER)
        self.format = detect_format(reply) or "standard"
        """The format in which this template's model writes its calls."""
        message_end = "|".join(map(re.escape, stop_markers(self.format)))
        self._example = (
            re.split(message_end, reply)[0] if self._has_calls else conversation.write_call(_EXAMPLE)
        )
        markers = special_markers(self.format) | {m for m in special_markers(None) if m in source}
        self._markers = {m for m in markers | set(_TOKEN_SHAPES.findall(source)) if m[0] in "<["}

    def render(
        self,
        messages: Iterable[Mapping[str, Any]],
        tools: Tools | None = None,
        *,
        add_generation_prompt: bool = True,
        bos_token: str = "",
        eos_token: str = "",
        **variables: Any,
    ) -> str:
        markers = self._markers | {token for token in (bos_token, eos_token) if len(token) > 1}
        # Only the instructions are trusted. All other text is guarded, and so are the tools' descriptions.
        history = [
            message if message["role"] == "system" else guard(message, markers)
            for message in conversation.normalise(messages)
        ]
        offered = guard([conversation.normalise_tool(tool) for tool in tools or ()], markers)
        variables |= {
            "add_generation_prompt": add_generation_prompt,
            "bos_token": bos_token,
            "eos_token": eos_token or ("</s>" if self.format == "mistral" else ""),
        }
        if offered and self._lists_tools:
            with suppress(TemplateError):  # Some list only the simplest schemas.
                return self._render(messages=self._adapt(history), tools=offered, **variables)
        if offered:
            history = conversation.describe_tools(history, offered, self._example)
        return self._render(messages=self._adapt(history), **variables)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a rendered prompt ends inside a block of reasoning."""
        rules = grammar_for(self.format).rules
        openers = tuple(marker for marker, found in rules.items() if found[0][0].means == Means.REASONING)
        return prompt.rstrip().endswith(openers)

    def skip_to_answer(self, prompt: str) -> str:
        """The prompt, continued past any reasoning or header to where the text of an answer begins."""
        before, answer, _ = self._reply_to_user(_ANSWER).partition("ANSWER_TEXT")
        prompt += before if answer else ""
        return prompt + "</think>" if self.opens_reasoning(prompt) else prompt

    def _adapt(self, messages: list[Message]) -> list[Message]:
        if not self._has_calls:
            messages = conversation.calls_as_text(messages)
        elif not self._has_parallel_calls:
            messages = conversation.one_call_per_message(messages)
        if self._misplaces_preambles:
            messages = conversation.preambles_as_reasoning(messages)
        if not self._has_results:
            messages = conversation.results_as_user_messages(messages)
        messages = conversation.system_as_user_messages(messages, keep_leading=self._has_system)
        if not self._allows_user_after_result:
            messages = conversation.answer_before_user_messages(messages)
        return conversation.join_repeated_roles(messages)

    def _try(
        self, *messages: Mapping[str, Any], tools: Tools = (), add_generation_prompt: bool = True
    ) -> str:
        offered = {"tools": [conversation.normalise_tool(tool) for tool in tools]} if tools else {}
        try:
            return self._render(
                messages=conversation.normalise(messages),
                add_generation_prompt=add_generation_prompt,
                bos_token="",
                eos_token="",
                **offered,
            )
        except TemplateError:
            return ""

    def _reply_to_user(self, message: Mapping[str, Any]) -> str:
        """What the model would have to write for this message."""
        prompt, whole = self._try(_USER), self._try(_USER, message, add_generation_prompt=False)
        while not whole.startswith(prompt):  # A prompt may open reasoning that a past message lacks.
            prompt = prompt[: max(prompt.rfind("<"), 0)]
        return whole[len(prompt) :]


@lru_cache(maxsize=32)
def load_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def apply_template(
    template: str,
    messages: Iterable[Mapping[str, Any]],
    tools: Tools | None = None,
    *,
    add_generation_prompt: bool = True,
    **variables: Any,
) -> str:
    """Render OpenAI-style messages with the text of a model's Jinja chat template.

    The tools, calls and results reach the model even where the template has no place for them, and markers
    in quoted text are made inert. Other variables, such as `bos_token`, are passed to the template.
    """
    return load_template(template).render(
        messages, tools, add_generation_prompt=add_generation_prompt, **variables
    )
