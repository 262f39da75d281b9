"""From a signature to the schema that a model sees, and from the model's JSON to Python's arguments."""

import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, RootModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, ErrorDetails, SchemaValidator, core_schema, from_json, to_json
from typing_extensions import TypedDict

from toolcell_proto.errors import LoadError
from toolcell_proto.json_schema import resolve
from toolcell_proto.limits import MAX_JSON_DEPTH, is_too_deep
from toolcell_runner.authoring.conforming import drop_default_nulls, keep_digits
from toolcell_runner.authoring.context import ToolContext
from toolcell_runner.authoring.wrapping import globals_of, split_partial

Problem = tuple[tuple[str | int, ...], str]
"""A place in the arguments, and what is wrong there."""

_MAX_PROBLEMS = 10
_MANY_KEYS_BYTES = 64 * 1024  # Below this, the parser's cache of keys costs more than it saves.
_NOT_VALIDATORS = "default", "expected", "metadata", "serialization"  # Keys of a core schema.
_SCALARS: tuple[Any, ...] = (str, int, float, bool)
_CONTAINERS: tuple[Any, ...] = (
    list,
    dict,
    *(list[item] for item in (*_SCALARS, Any, dict, dict[str, Any])),  # type: ignore[valid-type]
    *(dict[str, item] for item in (*_SCALARS, Any)),  # type: ignore[valid-type]
)
COMMON_HINTS = frozenset({Any, *_SCALARS, *_CONTAINERS, *(hint | None for hint in _SCALARS + _CONTAINERS)})


class InvalidArguments(Exception):
    """Its message tells the model what to change."""


class Arguments:
    def __init__(self, function: Callable[..., Any], json_schema: Mapping[str, Any] | None) -> None:
        parameters, self._fixed = _read_parameters(function)
        self._positional = [each.name for each in parameters if each.kind is Parameter.POSITIONAL_ONLY]
        self._contexts = [each.name for each in parameters if _is_context(each.annotation)]
        self._rest = next((each for each in parameters if each.kind is Parameter.VAR_KEYWORD), None)
        self._named = [
            each for each in parameters if each is not self._rest and each.name not in self._contexts
        ]
        self._declared = None
        if json_schema is not None:
            from toolcell_runner.authoring.json_schema import JsonSchema

            self._declared = JsonSchema(json_schema)
        self._is_one_model = len(self._named) == 1 and not self._rest and _is_model(self._named[0].annotation)
        self._common = self._common_validator()
        self._validator = self._common or self._adapter.validator

    def json_schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        if self._declared:
            self._declared.require_checkable()
            self._require_parameters_for(self._declared.root)
            return dict(self._declared.root)
        schema = self._hinted_schema()
        if reference := schema.pop("$ref", None):  # A recursive model: providers want an object on top.
            schema |= resolve(reference, schema)
        schema.pop("title", None)
        schema["properties"] = {
            name: {"description": descriptions[name]} | field if name in descriptions else field
            for name, field in schema["properties"].items()
        }
        return schema

    @property
    def accepts_more(self) -> bool:
        """Whether `bind` may accept what does not fit `json_schema`."""
        return not self._declared and _accepts_more(self._adapter.core_schema)

    def bind(self, text: str | bytes, context: ToolContext) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the named arguments of the call."""
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        data = data.strip() or b"{}"  # What some models send to a tool with no parameters.
        given = _parse_object(data)
        if self._declared and (problems := self._declared.check(given, limit=_MAX_PROBLEMS)):
            raise InvalidArguments(_describe(problems))
        if self._rest and (fixed := self._fixed & given.keys()):
            raise InvalidArguments(_describe([self._no_such_argument(name) for name in sorted(fixed)]))
        try:
            values = self._validate(data, given)
        except ValidationError as error:
            found = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            raise InvalidArguments(_describe([self._explain(each) for each in found])) from None
        named = {self._named[0].name: values} if self._is_one_model else values
        named |= dict.fromkeys(self._contexts, context)
        for each in self._named:  # As in a plain call, a decorator sees only what was sent.
            if each.name not in given and _is_own_default(each, named[each.name]):
                del named[each.name]
        return [named.pop(name) for name in self._positional], named

    def _validate(self, data: bytes, given: dict[str, Any]) -> Any:
        if _may_be_rounded(data, given):
            try:
                data = keep_digits(data.decode(), self._hinted_schema).encode()
            except ValueError as error:
                raise InvalidArguments(f"The arguments cannot be read: {error}.") from None
        elif self._common:  # Simple hints read parsed values as they read JSON, which saves parsing it again.
            with suppress(ValidationError):  # An error is worded for JSON, below.
                return self._common.validate_python(given)
        try:
            return self._validator.validate_json(data)
        except ValidationError as error:
            problems = error.errors(include_url=False)
            refused = {step for each in problems if each["input"] is None for step in each["loc"]}
            if not refused:
                raise
        arguments = drop_default_nulls(from_json(data), self._hinted_schema(), refused)
        return self._validator.validate_json(to_json(arguments))

    def _hinted_schema(self) -> dict[str, Any]:
        return self._adapter.json_schema(schema_generator=_PlainSchema)

    def _common_validator(self) -> SchemaValidator | None:
        """For simple hints, a validator made of schemas that the template has built, which is far quicker."""
        if self._rest:
            return None
        fields = {}
        for each in self._named:
            if isinstance(each.default, FieldInfo) or not (schema := _ready_schema(each.annotation)):
                return None
            if each.default is not Parameter.empty:
                schema = core_schema.with_default_schema(schema, default=each.default)
            fields[each.name] = core_schema.typed_dict_field(schema, required=each.default is Parameter.empty)
        return SchemaValidator(
            core_schema.typed_dict_schema(fields, extra_behavior="forbid"), {"cache_strings": False}
        )

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        if self._is_one_model:
            return TypeAdapter(self._named[0].annotation)
        # Unlike a model's fields, a TypedDict's keys may have any name: `schema`, `copy`, `_id`.
        fields = {each.name: _with_default(each) for each in self._named}
        rest = {"extra_items": self._rest.annotation} if self._rest else {}
        typed_dict = cast(Any, TypedDict)("Arguments", fields, **rest)
        typed_dict.__pydantic_config__ = ConfigDict(extra="allow" if self._rest else "forbid")
        try:
            return TypeAdapter(typed_dict)
        except PydanticUserError as error:
            raise LoadError(
                f"JSON cannot fill one of its parameters. {error.message.partition('. ')[0]}. "
                "Use JSON's types, enums, dates, dataclasses or pydantic models."
            ) from None

    def _require_parameters_for(self, schema: Mapping[str, Any]) -> None:
        if not self._is_one_model and (fixed := self._fixed & schema.get("properties", {}).keys()):
            raise LoadError(
                f"json_schema offers `{min(fixed)}`, which the partial fixes. Remove one of them."
            )
        if self._rest or self._is_one_model:
            return
        taken = self._hinted_schema()["properties"]
        if unknown := schema.get("properties", {}).keys() - taken.keys():
            raise LoadError(
                f"json_schema offers `{min(unknown)}`. Add that parameter to the function, or **kwargs."
            )

    def _explain(self, error: ErrorDetails) -> Problem:
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1 and not self._is_one_model:
            return self._no_such_argument(error["loc"][0])
        return error["loc"], error["msg"]

    def _no_such_argument(self, name: str | int) -> Problem:
        # The schema has a parameter's alias, if it has one.
        names = [each.name for each in self._named] if self._common else self._hinted_schema()["properties"]
        known = ", ".join(names) or "none"
        return (name,), f"There is no such argument. The tool takes: {known}"


def return_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """That of the function's return hint. None if it has none that JSON Schema can express."""
    try:
        adapter = TypeAdapter(_resolve_hint(_read_signature(function).return_annotation, function))
        schema = adapter.json_schema(mode="serialization", schema_generator=_PlainSchema)
        # A result has a label in the place of each image.
        return None if not schema or b'"media_type"' in to_json(schema) else schema
    except Exception:
        return None


class _PlainSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title would repeat the name, at the cost of the model's tokens.

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> dict[str, Any]:
        if schema.get("default", ...) is None and schema["schema"]["type"] not in ("any", "nullable"):
            schema = {**schema, "schema": core_schema.nullable_schema(schema["schema"])}
        return super().default_schema(schema)


def _accepts_more(part: Any) -> bool:
    """Whether this part of a core schema has an alias, a validator that sees raw input, or its own schema."""
    if isinstance(part, list | tuple):
        return any(map(_accepts_more, part))
    if not isinstance(part, dict):
        return False
    if not isinstance(kind := part.get("type"), str):  # Fields, by name.
        return any(map(_accepts_more, part.values()))
    return bool(
        kind in ("function-before", "function-wrap", "function-plain", "generator")
        or part.get("validation_alias")
        or part.get("custom_init")
        or part.get("metadata", {}).get("pydantic_js_annotation_functions")
        or any(_accepts_more(each) for name, each in part.items() if name not in _NOT_VALIDATORS)
    )


@functools.cache
def common_schema(hint: Any) -> CoreSchema:
    return TypeAdapter(hint).core_schema


def _ready_schema(hint: Any) -> CoreSchema | None:
    if _is_common(hint):
        return common_schema(hint)
    choices = list(typing.get_args(hint))
    is_choice = typing.get_origin(hint) is Literal and all(type(each) in (str, int) for each in choices)
    return core_schema.literal_schema(choices) if is_choice else None


def _read_parameters(function: Callable[..., Any]) -> tuple[list[Parameter], set[str]]:
    """The parameters that a call can fill, with their hints evaluated, and the names that a partial fixes."""
    function, positional, named = split_partial(function)
    fixed = set(named)
    if positional or named:
        signature = _read_signature(function)
        bound = signature.bind_partial(*positional, **named).arguments
        fixed |= {name for name in bound if signature.parameters[name].kind is not Parameter.VAR_KEYWORD}
    parameters = []
    for each in _plain_parameters(function) or _read_signature(function).parameters.values():
        if each.kind is Parameter.VAR_POSITIONAL or each.name in fixed:
            continue
        if each.name == "self" and each.annotation is Parameter.empty:
            raise LoadError("it is a method. Decorate a function, or a bound method: tool(instance.method).")
        parameters.append(each.replace(annotation=_evaluate_hint(each, function)))
    return parameters, fixed


def _plain_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Those of an unwrapped function with no `*` or `/`, or else none. `inspect` costs more page faults."""
    if type(function) is not FunctionType or sys.version_info >= (3, 14):
        return []
    code, defaults = function.__code__, function.__defaults__ or ()
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount
    if has_stars or code.co_posonlyargcount or vars(function).keys() & {"__wrapped__", "__signature__"}:
        return []
    names, hints, empty = code.co_varnames[: code.co_argcount], function.__annotations__, Parameter.empty
    return [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=hints.get(name, empty))
        for name, default in zip(names, (empty,) * (len(names) - len(defaults)) + defaults, strict=True)
    ]


def _read_signature(function: Callable[..., Any]) -> inspect.Signature:
    # From Python 3.14, hints are evaluated here, and they may name what only a type checker sees.
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _evaluate_hint(parameter: Parameter, function: Callable[..., Any]) -> Any:
    hint = parameter.annotation
    if hint is Parameter.empty:
        return Any
    if not _is_common(hint):
        try:
            hint = _resolve_hint(hint, function)
        except NameError as error:
            raise LoadError(
                f"in the hint of `{parameter.name}`, {error}. Define or import it at the top level of the "
                "file, outside `if TYPE_CHECKING`."
            ) from None
    return hint | None if parameter.default is None and hint in _SCALARS + _CONTAINERS else hint


def _resolve_hint(hint: Any, function: Callable[..., Any]) -> Any:
    """One at a time, since the return type may be a name that only a type checker can see."""
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, globals_of(function), include_extras=True)["hint"]


def _is_common(hint: Any) -> bool:
    try:
        return hint in COMMON_HINTS
    except TypeError:  # Annotated with something that has no hash.
        return False


def _is_context(hint: Any) -> bool:
    return hint is ToolContext or (not _is_common(hint) and hint == ToolContext | None)


def _is_model(hint: Any) -> bool:
    return type(hint) is type(BaseModel) and not issubclass(hint, RootModel)


def _is_own_default(parameter: Parameter, value: Any) -> bool:
    """Whether the function would fill the parameter with this value itself. pydantic copies containers."""
    is_copy = type(value) in (list, dict, set) and value == parameter.default
    return parameter.kind is not Parameter.POSITIONAL_ONLY and (value is parameter.default or is_copy)


def _with_default(parameter: Parameter) -> Any:
    default = parameter.default
    if default is Parameter.empty:
        return parameter.annotation
    return Annotated[parameter.annotation, default if isinstance(default, FieldInfo) else Field(default)]


def _parse_object(data: bytes) -> dict[str, Any]:
    too_deep = f"The arguments are nested more than {MAX_JSON_DEPTH} levels deep."
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings=len(data) > _MANY_KEYS_BYTES and "keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidArguments(too_deep) from None
        raise InvalidArguments(f"The arguments are not valid JSON: {error}. Send one JSON object.") from None
    if not isinstance(value, dict):
        raise InvalidArguments(f"The arguments must be a JSON object, by name, not {json.dumps(value)[:60]}.")
    if is_too_deep(value):
        raise InvalidArguments(too_deep)
    return value


def _may_be_rounded(data: bytes, given: dict[str, Any]) -> bool:
    """Whether parsing may have changed a number. It has not if the values are written back as they came."""
    return not {float, list, dict}.isdisjoint(map(type, given.values())) and to_json(given) != data


def _describe(problems: list[Problem]) -> str:
    lines = [f"- {'.'.join(map(str, path))[:200] or 'arguments'}: {text[:500]}" for path, text in problems]
    return "\n".join(["The arguments do not fit the tool's schema:", *lines])
