"""From what a tool returns or raises to a result that any JSON parser can read."""

import copy
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from toolcell_proto.calls import CallError, CallResult, ErrorKind, Image
from toolcell_proto.limits import MAX_JSON_DEPTH
from toolcell_runner.authoring.context import ToolFailure
from toolcell_runner.authoring.tables import named_row, simplifier_of

_MAX_INTEGER_BITS = 14_000  # Python and pydantic both refuse to read more than 4,300 digits.
_CONVERSIONS = ("to_dict", "tolist", "to_list")
_MISSING_VALUES = ("NAType", "NaTType")
_REMEDY = "Return JSON's types, dataclasses or pydantic models"


class _NotJson(Exception):
    pass


class _Withheld:
    """Hides a value from pydantic, which hands whatever it does not know to its fallback."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return str(self.value)  # For a model's own serializer, which may format it.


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
        return value if value.isascii() else clean_text(value)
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
    if kind is dict:
        for key in value:
            if type(key) is not str or not key.isascii():
                break
        else:
            return {key: _to_json(item, images, depth + 1) for key, item in value.items()}
    if isinstance(value, Mapping):
        return _respell_keys(value, images, depth)
    if isinstance(value, Image):
        images.append(value)
        return f"[image {len(images)}: {value.media_type}]"
    return _to_json(_simplify(value, images, depth), images, depth)


def _respell_keys(value: Mapping[Any, Any], images: list[Image], depth: int) -> Any:
    pairs = [(key, _to_json(item, images, depth + 1)) for key, item in value.items()]
    by_text = {_to_key(key): item for key, item in pairs}
    if len(by_text) == len(pairs):
        return by_text
    # Keys such as 1 and "1" would be one key in JSON.
    return [[_to_json(key, images, depth + 2), item] for key, item in pairs]


def _simplify(value: Any, images: list[Image], depth: int) -> Any:
    def fallback(unknown: Any) -> Any:
        if unknown is value:
            raise _NotJson(f"{_name_culprit(value)}. {_REMEDY}")
        return _to_json(unknown.value if isinstance(unknown, _Withheld) else unknown, images, depth + 1)

    if convert := _conversion_of(value):
        try:
            return convert(value)
        except Exception as error:
            raise _NotJson(f"its {type(value).__name__} could not be converted ({error})") from None
    if isinstance(value, Set) and not isinstance(value, MappingView):
        with suppress(TypeError):
            return sorted(value)  # So that equal sets give equal results.
    if isinstance(value, Iterator):
        return list(_items_of(value))
    if isinstance(value, list | tuple | deque | range | Set | MappingView):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeError:
            raise _NotJson(
                "it holds bytes that are not utf-8. Return them as base64, or as an Image"
            ) from None
    if not _is_record(value):
        return to_jsonable_python(value, fallback=fallback, inf_nan_mode="constants")
    if serializer := getattr(value, "__pydantic_serializer__", None):  # Its aliases and exclusions count.
        dump = partial(serializer.to_python, mode="json", by_alias=True, warnings=False, fallback=fallback)
        if (record := _withhold(value, depth)) is not value:
            count = len(images)
            # A serializer or a computed field of the model's own may need the real values.
            with suppress(PydanticSerializationError, AttributeError, TypeError):
                return dump(record)
            del images[count:]
        return dump(value)
    return _fields_of(value)


def _items_of(iterator: Iterator[Any]) -> Iterator[Any]:
    if _is_file(iterator):
        # It would give only the lines after its position, and none if it has just been written.
        raise _NotJson(f"{_name_culprit(iterator)}. Return its content, from `read()` or `getvalue()`")
    for item in iterator:
        if item is iterator:
            raise _NotJson(f"{_name_culprit(iterator)}, which yields itself. {_REMEDY}")
        yield item


def _is_file(value: Any) -> bool:
    return isinstance(value, Iterator) and hasattr(value, "readline")


def _name_culprit(value: Any) -> str:
    return f"it holds an object of type {type(value).__name__}"


def _conversion_of(value: Any) -> Callable[[Any], Any] | None:
    if type(value).__name__ in _MISSING_VALUES:
        return lambda _: None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return lambda row: named_row(row._fields, row)
    methods = (getattr(type(value), name, None) for name in _CONVERSIONS)
    return simplifier_of(value) or next(filter(callable, methods), None)


def _is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def _fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        return vars(record) | (record.model_extra or {})
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _withhold(value: Any, depth: int) -> Any:
    """A copy in which the parts that pydantic would spoil are `_Withheld`, or the value if it has none."""
    if type(value) in (str, int, bool) or value is None:
        return value
    if isinstance(value, float):
        return _Withheld(value) if math.isinf(value) else value
    if depth >= MAX_JSON_DEPTH or _is_file(value):
        return _Withheld(value)
    if isinstance(value, Image) or (isinstance(value, date | timedelta) and _is_finer_than_python(value)):
        return _Withheld(value)
    if isinstance(value, dict):
        # pydantic spells keys in its own way: True as "true", and (1, 2) as "1,2".
        is_text = all(type(key) is str and key.isascii() for key in value)
        with suppress(PydanticSerializationError, TypeError, UnicodeError):
            if not is_text and len(to_jsonable_python(dict.fromkeys(value))) < len(value):
                return _Withheld(value)
        parts = value
    elif type(value) in (list, tuple):
        parts = dict(enumerate(value))
    elif _is_record(value):
        parts = _fields_of(value)
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := _withhold(old, depth + 1)) is not old}
    if not changed:
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    if not _is_record(value):
        return parts | changed if isinstance(value, dict) else type(value)((parts | changed).values())
    record = copy.copy(value)
    for name, part in changed.items():
        object.__setattr__(record, name, part)  # It may be frozen.
    return record


def _is_finer_than_python(time: date | timedelta) -> bool:
    """Whether pandas keeps in it what `datetime` cannot: nanoseconds, or that it is missing."""
    nanoseconds = getattr(time, "nanosecond", 0) or getattr(time, "nanoseconds", 0)
    return bool(nanoseconds) or type(time).__name__ in _MISSING_VALUES


def _to_key(key: Any) -> str:
    return clean_text(key if type(key) is str else str(_to_json(key, [], 0)))
