"""A Gemini model that hands its SDK the conversation ready for the wire.

The SDK validates and converts every message at each request, which takes five times as long as all the rest.
So the messages go in an `extra_body`, which it sends as it is.
"""

from functools import cache
from typing import Any, Self, cast

from google.genai.types import ContentUnionDict, GenerateContentConfigDict
from pydantic.alias_generators import to_camel
from pydantic_ai.models.google import GoogleModel
from pydantic_core import to_jsonable_python

_camel = cache(to_camel)


class GeminiModel(GoogleModel):
    async def _build_content_and_config(
        self, *arguments: Any, **options: Any
    ) -> tuple[list[ContentUnionDict], GenerateContentConfigDict]:
        contents, config = await super()._build_content_and_config(*arguments, **options)
        messages = to_jsonable_python(contents, bytes_mode="base64", by_alias=False, exclude_none=True)
        body = {
            "contents": [
                _Content(role=each["role"], parts=list(map(_spell, each["parts"]))) for each in messages
            ]
        }
        cast(dict[str, Any], config["http_options"])["extra_body"] = body
        return ["This is replaced by the extra body."], config


class _Content(dict[str, Any]):
    def __deepcopy__(self, memo: object) -> Self:
        return self  # The SDK copies its options several times, and changes no message.


def _spell(part: dict[str, Any]) -> dict[str, Any]:
    return {_camel(name): value for name, value in part.items() if value is not None}
