"""Chooses which of a conversation's images a model is sent. It gets a note in place of each other one.

The whole history goes with every request, so one image that a provider refuses would fail them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic_ai.messages import BinaryContent, ModelMessage, ModelRequest, ToolReturnPart, UserPromptPart

from toolcell.models.image_headers import MEDIA_TYPES, read_header

_MB = 1_000_000

CANNOT_SEE = "this model cannot see images. Use a tool that gives the content as text"
REFUSED = (
    "the provider refused the request that held it. It may be damaged, or this model may not see images. "
    "Ask for one image at a time, or use a tool that gives the content as text"
)
NOT_STORED = "the conversation has no room to keep it. Ask for it again if you need it"
_DAMAGED = "it is not a whole PNG, JPEG, GIF or WebP image. Check the file, or make it again"
_TOO_MANY = "it came with more images than one request can hold. Ask for it again, with fewer or smaller ones"
_EVICTED = "newer images have taken its place. Ask for it again if you need it"


@dataclass(frozen=True)
class ImageLimits:
    """Sizes are of files, so a quarter less than providers' limits on base64. Totals leave room for text."""

    media_types: Sequence[str] = MEDIA_TYPES
    bytes_each: int = 12 * _MB
    bytes_in_all: int = 12 * _MB
    count: int = 100
    side_pixels: int = 65_535
    side_pixels_among_many: int = 65_535
    many: int = 20


_GEMINI = ImageLimits(media_types=("image/png", "image/jpeg", "image/webp"))
_LIMITS = {
    "anthropic": ImageLimits(
        bytes_each=3_900_000, bytes_in_all=18 * _MB, side_pixels=8000, side_pixels_among_many=2000
    ),
    "bedrock": ImageLimits(bytes_each=3_750_000, count=20, side_pixels=8000),
    "google": _GEMINI,
    "google-cloud": _GEMINI,
    "openai": ImageLimits(bytes_each=15 * _MB, bytes_in_all=30 * _MB, count=500),
}


@dataclass
class _Image:
    content: BinaryContent
    longest_side: int = 0
    withheld_because: str | None = None


def images_of(message: ModelMessage) -> list[BinaryContent]:
    return [image for part in message.parts for image in _images_in(part)]


def withhold_images(message: ModelMessage, reason: str) -> ModelMessage:
    return _rewrite(message, [_Image(content, withheld_because=reason) for content in images_of(message)])


def fit_images(messages: Sequence[ModelMessage], provider: str) -> list[ModelMessage]:
    """The messages, with no more images than the provider takes. The newest are preferred."""
    limits = _LIMITS.get(provider, ImageLimits())
    images = [[_inspect(content, limits) for content in images_of(message)] for message in messages]
    older: list[_Image] = []
    for of_message in filter(None, images):
        new: list[_Image] = []
        for image in of_message:
            if not image.withheld_because:
                if _fit([*new, image], limits):
                    new.append(image)
                else:
                    image.withheld_because = _TOO_MANY
        # Half are dropped at once, since each change to an old message makes the prompt cache miss.
        while not _fit(older + new, limits):
            half = (len(older) + 1) // 2
            for image in older[:half]:
                image.withheld_because = _EVICTED
            del older[:half]
        older += new
    return list(map(_rewrite, messages, images))


def _images_in(part: object) -> list[BinaryContent]:
    if not isinstance(part, ToolReturnPart | UserPromptPart) or not isinstance(part.content, list):
        return []
    return [item for item in part.content if isinstance(item, BinaryContent)]


def _inspect(content: BinaryContent, limits: ImageLimits) -> _Image:
    if (header := read_header(content.data)) is None:
        return _Image(content, withheld_because=_DAMAGED)
    media_type, width, height = header
    image = _Image(BinaryContent(content.data, media_type=media_type), max(width, height))
    if media_type not in limits.media_types:
        image.withheld_because = f"this model does not take {media_type}. Convert it to PNG"
    elif image.longest_side > limits.side_pixels:
        image.withheld_because = (
            f"it is {width} by {height} pixels, and this model takes {limits.side_pixels} on a side. "
            "Scale it down, or cut it into parts"
        )
    elif len(content.data) > limits.bytes_each:
        image.withheld_because = (
            f"it has {len(content.data):,} bytes, and this model takes {limits.bytes_each:,}. "
            "Scale it down, or save it as JPEG"
        )
    return image


def _fit(images: Sequence[_Image], limits: ImageLimits) -> bool:
    has_large = any(image.longest_side > limits.side_pixels_among_many for image in images)
    return (
        len(images) <= (limits.many if has_large else limits.count)
        and sum(len(image.content.data) for image in images) <= limits.bytes_in_all
    )


def _rewrite(message: ModelMessage, images: Sequence[_Image]) -> ModelMessage:
    if not images or not isinstance(message, ModelRequest):
        return message
    remaining = iter(images)
    parts = list(message.parts)
    for index, part in enumerate(parts):
        own = [next(remaining) for _ in _images_in(part)]
        if own and isinstance(part, ToolReturnPart):
            parts[index] = _rewrite_result(part, own)
        elif own and isinstance(part, UserPromptPart):
            parts[index] = _rewrite_prompt(part, own)
    return replace(message, parts=parts)


def _rewrite_prompt(part: UserPromptPart, images: Sequence[_Image]) -> UserPromptPart:
    """Each image, or its note, keeps its place among the texts."""
    shown = (
        f"[Image {number} is not shown: {image.withheld_because}.]"
        if image.withheld_because
        else image.content
        for number, image in enumerate(images, 1)
    )
    content = [next(shown) if isinstance(item, BinaryContent) else item for item in part.content]
    texts = [item for item in content if isinstance(item, str)]
    return replace(part, content="\n\n".join(texts) if len(texts) == len(content) else content)


def _rewrite_result(part: ToolReturnPart, images: Sequence[_Image]) -> ToolReturnPart:
    numbers: dict[str | None, list[str]] = {}
    for number, image in enumerate(images, 1):
        numbers.setdefault(image.withheld_because, []).append(str(number))
    notes = [f"[Image {', '.join(which)} is not shown: {why}.]" for why, which in numbers.items() if why]
    text = "\n".join([str(part.content_items()[0]), *notes])
    shown = [image.content for image in images if not image.withheld_because]
    return replace(part, content=[text, *shown] if shown else text)
