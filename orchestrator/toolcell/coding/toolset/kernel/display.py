"""Turns what a cell displays into images for its result, or into printed text."""

import base64
import html
import io
import re
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.utils.dir2 import get_real_method

from toolcell import Image

from ..limits import MAX_IMAGE_BYTES
from .tracebacks import tell

_MAX_IMAGES = 20
_MAX_TOTAL_BYTES = 10_000_000  # In base64, this still fits in a result.
_MAX_FIGURE_PIXELS = 2000  # Along a side. Providers scale down or refuse larger ones.
_SIGNATURES: dict[Any, bytes] = {
    "image/png": b"\x89PNG\r\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
_MARKUP = ("text/markdown", "text/latex", "application/json", "text/html")
_SAYS_NOTHING = re.compile(r"(<[\w.<>]+ (object|at 0x\w+|object at 0x\w+)>)?")
_PLAIN_TYPES = (str, int, float, bool, list, dict, tuple)


class Formatter(DisplayFormatter):  # type: ignore[misc]
    """Computes only what will be shown. A data frame's HTML, for one, is slow and of no use here."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", self._draw)
        self.drawn: dict[Any, bytes] = {}
        """The figures of this cell. A second drawing can differ by a pixel, and would be shown again."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], Any]:
        if type(obj) in _PLAIN_TYPES:
            return {"text/plain": repr(obj)}, {}
        if display_itself := get_real_method(obj, "_ipython_display_"):
            display_itself()
            return {}, {}
        data = super().format(obj, include=list(_SIGNATURES))[0]
        if not data and _SAYS_NOTHING.fullmatch(text := repr(obj)):
            return super().format(obj, include=_MARKUP)[0] | {"text/plain": text}, {}
        return data or {"text/plain": text}, {}

    def _draw(self, figure: Any) -> bytes:
        if figure.stale or figure not in self.drawn:
            dpi = min(figure.dpi, _MAX_FIGURE_PIXELS / max(figure.get_size_inches()))
            figure.canvas.print_figure(file := io.BytesIO(), format="png", dpi=dpi, bbox_inches="tight")
            self.drawn[figure], figure.stale = file.getvalue(), False
        return self.drawn[figure]


class Publisher(DisplayPublisher):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._images: list[Image] = []
        self._left_out = 0

    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        if kinds := [kind for kind in _SIGNATURES if kind in data]:
            self._add([Image(data=_decode(data[kind]), media_type=kind) for kind in kinds])
        elif data:
            print(_as_text(data))

    def clear_output(self, wait: bool = False) -> None:
        """What has been printed cannot be taken back."""

    def take_images(self) -> list[Image]:
        if self._left_out:
            tell(
                f"[{self._left_out} image(s) left out. A cell can show {_MAX_IMAGES}, of up to "
                f"{MAX_IMAGE_BYTES / 1e6:g} MB each and {_MAX_TOTAL_BYTES / 1e6:g} MB in all.]"
            )
        self.shell.display_formatter.drawn.clear()
        images, self._images, self._left_out = self._images, [], 0
        return images

    def _add(self, versions: list[Image]) -> None:
        """Take the first version of a picture that fits."""
        room = min(MAX_IMAGE_BYTES, _MAX_TOTAL_BYTES - sum(len(each.data) for each in self._images))
        image = next((each for each in versions if len(each.data) <= room), versions[0])
        if image in self._images:
            return
        if not image.data.startswith(_SIGNATURES[image.media_type]):  # A provider would refuse the request.
            tell(f"[An image was left out, because its data is not {image.media_type}.]")
        elif len(image.data) > room or len(self._images) == _MAX_IMAGES:
            self._left_out += 1
        else:
            self._images.append(image)


def _decode(data: bytes | str) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else data


def _as_text(data: dict[str, Any]) -> str:
    text = str(data.get("text/plain", ""))
    kind = next((kind for kind in _MARKUP if kind in data), None)
    if kind and _SAYS_NOTHING.fullmatch(text):
        text = _strip_tags(data[kind]) if kind == "text/html" else str(data[kind])
    return text if text or "text/plain" in data else f"[Cannot show {', '.join(data)}. Display a PNG.]"


def _strip_tags(markup: str) -> str:
    markup = re.sub(r"(?is)<(script|style)\b.*?</\1>", "", markup)
    markup = re.sub(r"(?i)</t[dh]>\s*", "\t", markup)
    markup = re.sub(r"(?i)<br\b[^>]*>|</(p|div|tr|li|h\d)>", "\n", markup)
    return re.sub(r"\s*\n\s*", "\n", html.unescape(re.sub(r"<[^<>]*>", "", markup))).strip()
