"""A model that follows a script, for tests and demos. It is data, so it travels with the job."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec

ScriptedCall = tuple[str, Mapping[str, Any] | str]
ScriptedStep = str | ScriptedCall | Sequence[str | ScriptedCall]

MAX_PARTS = 1000  # The most texts and calls in one step, and the most words that it streams singly.

_PLACEHOLDER = re.compile(r"\{\{\s*(?:(prompt)|(?:result|results\[(-?\d+)\])((?:\.[\w-]+)*))\s*\}\}")


class ScriptedModel:
    """Gives one step for each request, and starts over after the last. It needs no key.

    A step is a text, a call `(tool, arguments)`, or a list of them, whose calls run in parallel.
    Texts and arguments may quote the conversation: `{{prompt}}`, the latest `{{result}}`,
    `{{results[0]}}`, or a part such as `{{results[-2].city}}`.

        ScriptedModel(("sum_numbers", {"a": 15, "b": 27}), "It is {{result}}.")
    """

    def __init__(self, *steps: ScriptedStep, delay: float = 0) -> None:
        """`delay` is the seconds that each reply takes, spread over its words and calls."""
        if not steps:
            raise UsageError('A ScriptedModel needs at least one step, such as ScriptedModel("Hello").')
        script = [[_part(part) for part in (step if isinstance(step, list) else [step])] for step in steps]
        try:
            json.dumps(script)
        except (TypeError, ValueError) as error:
            raise UsageError(f"A ScriptedModel's arguments must be JSON: {error}.") from None
        self.spec = ModelSpec(name="scripted:script", options={"steps": script, "delay": delay})


def _part(part: object) -> dict[str, Any]:
    match part:
        case str():
            return {"text": part}
        case (str() as tool, str() as arguments):
            return {"tool": tool, "arguments": arguments}
        case (str() as tool, Mapping() as arguments):
            return {"tool": tool, "arguments": dict(arguments)}
    raise UsageError(f"A scripted step is a text, a (tool, arguments) pair or a list of them, not {part!r}.")


def fill(template: Any, prompt: str, results: Sequence[str]) -> Any:
    """Replace the placeholders in a JSON value. One that stands alone keeps the type of what it quotes."""
    match template:
        case dict():
            return {key: fill(value, prompt, results) for key, value in template.items()}
        case list():
            return [fill(value, prompt, results) for value in template]
        case str() if (alone := _PLACEHOLDER.fullmatch(template)) and not alone[1]:
            return _parsed(_quote(alone, prompt, results))
        case str():
            return fill_text(template, prompt, results)
    return template


def fill_text(template: str, prompt: str, results: Sequence[str]) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: _quote(placeholder, prompt, results), template)


def _quote(placeholder: re.Match[str], prompt: str, results: Sequence[str]) -> str:
    wants_prompt, position, path = placeholder.groups()
    if wants_prompt:
        return prompt
    try:
        text = results[int(position or -1)]
    except IndexError:
        raise UsageError(f"The script quotes {placeholder[0]}, but has {len(results)} results.") from None
    if not path:
        return text
    value = _parsed(text)
    try:
        for key in path.split(".")[1:]:
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"The script quotes {placeholder[0]}, but the result is {text[:500]}") from None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
