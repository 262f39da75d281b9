"""From what a tool returns or raises to a result that any JSON parser can read."""

import math
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from toolcell_proto.calls import CallError, CallResult, ErrorKind, Image
from toolcell_proto.limits import MAX_JSON_DEPTH
from toolcell_runner.authoring.context import ToolFailure

_MAX_INTEGER_BITS = 14_000  # Python and pydantic both refuse to read more than 4,300 digits.
_CONVERSIONS = ("to_dict", "tolist", "to_list")  # Of pandas, numpy and polars, none of which is imported.
_MISSING_VALUES = ("NAType", "NaTType")


class _NotJson(Exception):
    pass


def returned(value: object) -> CallResult:
    images: list[Image] = []
    try:
        output = _to_json(value, images, 0)
    except (_NotJson, PydanticSerializationError, UnicodeError, RecursionError) as error:
        message = f"The tool ran, but what it returned cannot be sent as JSON: {error}."
        return CallResult.failure(ErrorKind.EXCEPTION, clean_text(message))
    return CallResult(output=output, images=tuple(images))


def failed(failure: ToolFailure) -> CallResult:
    try:
        details = _to_json(failure.details, [], 0)
    except Exception as error:  # The failure itself matters more than its details.
        details = clean_text(f"The details cannot be sent as JSON: {error}.")
    return CallResult(
        error=CallError(
            kind=ErrorKind.FAILED,
            code=clean_text(str(failure.code)),
            message=clean_text(str(failure.message)),
            details=details,
            retryable=bool(failure.retryable),
        )
    )


def clean_text(text: str) -> str:
    """Replace lone surrogates, as in a file name that is not UTF-8, which JSON cannot carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _to_json(value: Any, images: list[Image], depth: int) -> Any:
    kind = type(value)
    if kind is str:
        return clean_text(value)
    if kind is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else f"{Decimal(value):f}"
    if kind is float:
        return value if math.isfinite(value) else None if math.isnan(value) else str(Decimal(value))
    if kind is bool or value is None:
        return value
    if depth >= MAX_JSON_DEPTH:
        raise _NotJson(f"it contains itself, or is nested more than {MAX_JSON_DEPTH} levels deep")
    if kind is list or kind is tuple:
        return [_to_json(item, images, depth + 1) for item in value]
    if kind is dict or isinstance(value, Mapping):
        return {_to_key(key): _to_json(item, images, depth + 1) for key, item in value.items()}
    if isinstance(value, Image):
        images.append(value)
        return f"[image {len(images)}: {value.media_type}]"
    return _to_json(_simplify(value), images, depth)


def _simplify(value: Any) -> Any:
    if isinstance(value, Set) and not isinstance(value, MappingView):
        with suppress(TypeError):
            return sorted(value)  # So that equal sets give equal results.
    if isinstance(value, list | tuple | range | Set | MappingView | Iterator):
        return list(value)  # type: ignore[arg-type]
    if _conversion_of(value):
        return _convert(value)
    return to_jsonable_python(value, fallback=_convert, inf_nan_mode="constants")


def _conversion_of(value: Any) -> Callable[[Any], Any] | None:
    if type(value).__name__ in _MISSING_VALUES:
        return lambda _: None
    return next(filter(callable, (getattr(type(value), name, None) for name in _CONVERSIONS)), None)


def _convert(value: Any) -> Any:
    if convert := _conversion_of(value):
        return convert(value)
    raise _NotJson(f"it holds a {type(value).__name__}. Return JSON's types, dataclasses or pydantic models")


def _to_key(key: Any) -> str:
    return clean_text(key if type(key) is str else str(_to_json(key, [], 0)))
