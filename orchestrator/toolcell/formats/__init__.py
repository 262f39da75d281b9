"""Tool calls written as text, as open-weight models write them.

Parsing needs only the standard library. Jinja is imported when a template is first rendered.
"""

from toolcell.formats.grammar import detect_format_from_path, stop_markers
from toolcell.formats.parser import (
    Delta,
    Parsed,
    StreamParser,
    detect_format,
    parse,
    strip_markup,
    text_after_tool_calls,
)
from toolcell.formats.reply import ToolCall
from toolcell.formats.templates import apply_template

__all__ = [
    "Delta",
    "Parsed",
    "StreamParser",
    "ToolCall",
    "apply_template",
    "detect_format",
    "detect_format_from_path",
    "parse",
    "stop_markers",
    "strip_markup",
    "text_after_tool_calls",
]
