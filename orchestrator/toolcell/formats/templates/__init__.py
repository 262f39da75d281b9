"""Renders a conversation with a model's own chat template."""

from toolcell.formats.templates.sandbox import TemplateError
from toolcell.formats.templates.template import ChatTemplate, apply_template, load_template

__all__ = ["ChatTemplate", "TemplateError", "apply_template", "load_template"]
