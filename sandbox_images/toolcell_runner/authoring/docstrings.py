"""Takes the parameters' descriptions out of a docstring in Google's, NumPy's or Sphinx's style."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADING = r"(?:Args|Arguments|Keyword Args|Keyword Arguments|Params|Parameters|Other Parameters)"
_INDENTED = r"(?:\n+[ \t]+.*)"

# Each section runs to the next line that is not its own. Its first group holds the entries.
_GOOGLE = rf"^{_HEADING}:[ \t]*({_INDENTED}+)"
_NUMPY = rf"^{_HEADING}[ \t]*\n-{{3,}}[ \t]*((?:\n(?!.+\n-{{3,}}).*)*)"
_SPHINX = rf"^:(?:param|parameter|arg|argument|key|keyword) (?:[^:\n]* )?\\?\**(\w+):(.*{_INDENTED}*)\n?"
_SPHINX_TYPES = rf"^:r?type[ :].*{_INDENTED}*\n?"


class Docstring(NamedTuple):
    description: str
    """All but the parameters: what a tool returns and raises helps a model too."""
    parameters: dict[str, str]


def parse_docstring(text: str) -> Docstring:
    """`text` has lost its common indentation, as `inspect.getdoc` leaves it."""
    found: dict[str, str] = {}
    for section in re.findall(_GOOGLE, text, re.MULTILINE):
        for head, rest in _entries(section):
            if entry := re.match(r"\**(\w+)\s*(?:\(.*?\))?\s*:(.*)", head):
                found[entry[1]] = f"{entry[2]} {rest}"
    for section in re.findall(_NUMPY, text, re.MULTILINE):
        for head, rest in _entries(section):
            found |= dict.fromkeys(re.findall(r"\w+", head.partition(":")[0]), rest)
    found |= dict(re.findall(_SPHINX, text, re.MULTILINE))

    for section in (_GOOGLE, _NUMPY, _SPHINX, _SPHINX_TYPES):
        text = re.sub(section, "", text, flags=re.MULTILINE)
    parameters = {name: " ".join(words.split()) for name, words in found.items() if words.strip()}
    return Docstring(re.sub(r"\n{3,}", "\n\n", text).strip(), parameters)


def _entries(section: str) -> Iterator[tuple[str, str]]:
    """Each line at the section's own indentation, with the deeper lines beneath it."""
    for _, head, rest in re.findall(r"^([ \t]*)(\S.*)((?:\n+\1[ \t]+.*)*)", section, re.MULTILINE):
        yield head, rest
