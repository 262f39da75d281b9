"""Jinja, set up as chat templates expect it. A template comes with a model, so it is not trusted."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

Render = Callable[..., str]


class TemplateError(ValueError):
    """A chat template is broken, or refuses the conversation."""


def compile_template(source: str) -> Render:
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # It has no loader, so a template cannot include a file.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    try:
        template = environment.from_string(_without_training_tags(source))
    except TemplateSyntaxError as error:
        raise TemplateError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error}"
        ) from None

    def render(**variables: Any) -> str:
        try:
            return template.render(variables)
        except Exception as error:  # A template's expressions can raise anything.
            raise TemplateError(f"The chat template failed: {error}") from error

    return render


def _without_training_tags(source: str) -> str:
    """`{% generation %}` marks what a model is trained on, and renders its body as it is."""
    return re.sub(r"(?<=\{%)([-+\s]+)(end)?generation\b", r"\1\2with", source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
