"""Reads the settings from a file and from `TOOLCELL_*` variables, and explains a mistake in them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ValidationError,
)
from pydantic_core import ErrorDetails, from_json

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.prices import Price
from toolcell_runtime.settings.schema import Ceiling, NamedToken, Settings
from toolcell_runtime.trust import check_trusted

FOLDER_FILE = Path("toolcell.toml")
MAX_FILE_BYTES = 1 * MB


_PREFIX = "TOOLCELL_"
_FILE_VARIABLE = "TOOLCELL_CONFIG"
_NOT_SETTINGS = (_FILE_VARIABLE, "TOOLCELL_SECRET_", "TOOLCELL_COMPOSE_", "TOOLCELL_TEST_")
_SECRET_HOSTS = "TOOLCELL_SECRET_HOSTS"  # A setting, although it starts as a secret's variable does.
_TABLES: dict[str, type[BaseModel]] = {"prices": Price, "named_tokens": NamedToken}


def load_settings() -> Settings:
    """Read TOOLCELL_CONFIG's file, or else ./toolcell.toml, which must be trusted. Variables win."""
    path, values = FOLDER_FILE, {}
    if named := os.environ.get(_FILE_VARIABLE):
        path = Path(named)
        values = parse_file(path, _read_file(path))
    elif os.path.lexists(path):
        content = read_folder_file()
        check_trusted(path, content)
        values = parse_file(path, content)
    origins: dict[tuple[str, ...], str] = {}
    for variable, text in sorted(os.environ.items()):  # So a whole table comes before its single entries.
        table, _, secret = variable.partition("__")
        if table == _SECRET_HOSTS and (text or secret):
            # The secret's name keeps its case. An empty entry is kept, so that validation refuses it:
            # if it were ignored, the secret would be unbound, and tools would get its value.
            keys: tuple[str, ...] = ("secret_hosts", secret) if secret else ("secret_hosts",)
            origins[keys] = variable
            _merge(values, keys, _decode(variable, keys, text))
        elif variable.startswith(_PREFIX) and not variable.startswith(_NOT_SETTINGS):
            keys = tuple(variable.removeprefix(_PREFIX).lower().split("__"))
            # An empty variable is an unset one, except that an empty `allow` or `models` allows nothing.
            if text or keys[-1] in ("allow", "models"):
                origins[keys] = variable
                _merge(values, keys, _decode(variable, keys, text))
    return validate_settings(values, path, origins)


def validate_settings(values: dict[str, Any], path: Path, origins: Mapping[tuple[str, ...], str]) -> Settings:
    """`origins` has the variable behind each value that did not come from the file."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UsageError("\n".join(_describe(fault, origins, path) for fault in error.errors())) from None


def read_folder_file() -> bytes:
    if not FOLDER_FILE.is_file():  # A link to a pipe or a terminal would be waited on for ever.
        raise UsageError(f"{FOLDER_FILE.absolute()} is missing, or is not a regular file.")
    return _read_file(FOLDER_FILE)


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The settings in {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // MB} MB, the limit for a file of settings.")
    return data


def parse_file(path: Path, content: bytes) -> dict[str, Any]:
    import tomllib  # Most commands run with no file.

    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _decode(variable: str, keys: tuple[str, ...], text: str) -> object:
    """A variable can hold a whole table as JSON, which also allows keys that a variable's name cannot."""
    is_token = (keys[0] == "api_tokens" and keys[1:]) or (keys[0] == "named_tokens" and keys[2:])
    if is_token or not text.startswith("{"):
        return text
    try:
        return from_json(text)
    except ValueError as error:
        raise UsageError(f"{variable} is not valid JSON: {error}.") from None


def _merge(table: dict[str, Any], keys: tuple[str, ...], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[keys[-1]] = value


def _describe(fault: ErrorDetails, origins: Mapping[tuple[str, ...], str], path: Path) -> str:
    """Name the setting as it was written, and never its value, which may be a secret."""
    keys = tuple(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"`{'.'.join(keys)}` is not set. Its variable is {_PREFIX}{'__'.join(keys).upper()}."
    variable = next(
        (name for given, name in reversed(list(origins.items())) if given[: len(keys)] == keys[: len(given)]),
        None,
    )
    whole = origins.get(keys)
    place = whole or f"`{'.'.join(keys)}` in {variable or path}"
    if fault["type"] != "extra_forbidden":
        return f"{place} is invalid. {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
    from difflib import get_close_matches

    known = list((_TABLES.get(keys[0], Ceiling) if keys[1:] else Settings).model_fields)
    if close := get_close_matches(keys[-1], known, n=1):
        meant = _PREFIX + "__".join((*keys[:-1], *close)).upper() if whole else f"`{close[0]}`"
        return f"{place} is not a setting. Did you mean {meant}?"
    return f"{place} is not a setting. These are: {', '.join(known)}."
