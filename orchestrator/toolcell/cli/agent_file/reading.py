"""Reads an agent file and those of its sub-agents. Nothing is loaded or sent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from toolcell.cli.agent_file import tables
from toolcell.cli.inputs import read_bytes
from toolcell.loop.checks import check_agent_count
from toolcell.schemas.names import suggest
from toolcell.server import bodies
from toolcell_proto.errors import LoadError, UsageError
from toolcell_runtime.settings.loading import MAX_FILE_BYTES, parse_file

# Which table an unknown key is in, by the nearest of these in the location of pydantic's error.
_TABLES: dict[str, type[BaseModel]] = {
    "<inline>": tables.AgentTable,
    "<file>": tables.AgentInFile,
    "<named>": tables.NamedModel,
    "<script>": tables.Script,
    "<tools>": tables.ToolFile,
    "<servers>": tables.ServerFile,
    "code_tools": tables.CodeTools,
    "caller_tools": bodies.CallerTool,
    "ScriptedCall": bodies.ScriptedCall,
}
_MEANT = {"tools": "toolsets", "output_type": "output_schema", "parameters": "json_schema"}
_EXPECTED = {
    "string_type": "a text, in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list, as in [...], or a [[table]] in double brackets",
    "dict_type": "a table, as in { name = value }",
    "model_type": "a table, as in { name = value }",
}


@dataclass(frozen=True)
class AgentFile:
    path: Path
    keys: str
    """The keys that lead to the agent's table in the file, such as `agents[1].`"""
    table: tables.AgentTable
    agents: tuple[Self, ...]

    def walk(self) -> Iterator[Self]:
        yield self
        for each in self.agents:
            yield from each.walk()

    @contextmanager
    def blaming(self, key: str = "") -> Iterator[None]:
        """Say which part of the file a refusal is about."""
        try:
            yield
        except (UsageError, LoadError) as error:
            keys = f"{self.keys}{key}".rstrip(".")
            raise type(error)(f"{self.path}{f', `{keys}`' if keys else ''}: {error}") from None


def read_agent_file(path: Path) -> AgentFile:
    return _with_sub_agents(path, "", _read_table(path), [path], count(1))


def _with_sub_agents(
    path: Path, keys: str, table: tables.AgentTable, files: Sequence[Path], numbers: Iterator[int]
) -> AgentFile:
    """`files` are this agent's and its ancestors', to find cycles. `numbers` counts the agents so far."""
    agents = []
    for position, entry in enumerate(table.agents):
        check_agent_count(next(numbers))
        its_keys = f"{keys}agents[{position}]"
        if isinstance(entry, tables.AgentTable):
            if "name" not in entry.model_fields_set:
                raise UsageError(f"{path}: `{its_keys}` needs a `name`, or else a `file`.")
            agents.append(_with_sub_agents(path, f"{its_keys}.", entry, files, numbers))
            continue
        chain = [*files, entry.file]
        if any(map(entry.file.samefile, files)):
            cycle = " > ".join(each.name for each in chain)
            raise UsageError(f"{path}: `{its_keys}` makes an agent its own sub-agent ({cycle}). Remove it.")
        its_table = _read_table(entry.file)
        names = {} if "name" in its_table.model_fields_set else {"name": entry.file.stem}
        its_table = its_table.model_copy(update=names | entry.model_dump(exclude={"file"}, exclude_none=True))
        agents.append(_with_sub_agents(entry.file, "", its_table, chain, numbers))
    return AgentFile(path, keys, table, tuple(agents))


def _read_table(path: Path) -> tables.AgentTable:
    if path.exists() and not path.is_file():  # A link to a pipe would be waited on for ever.
        raise UsageError(f"{path} is not a regular file. Name an agent's .toml file.")
    values = parse_file(path, read_bytes(path, MAX_FILE_BYTES))
    try:
        values = from_json(to_json(values))  # TOML has dates, which a schema or a script needs as text.
        return tables.AgentTable.model_validate(values, strict=True, context=path.parent)
    except ValidationError as error:
        # A misspelt key explains the missing one. Of a union's faults, the deepest is that of the kind meant.
        faults = error.errors()
        fault = min(faults, key=lambda each: (each["type"] != "extra_forbidden", -len(each["loc"])))
        raise UsageError(f"{path}: {_describe(fault, values)}") from None
    except ValueError:
        raise UsageError(f"{path} is nested too deeply. Simplify it.") from None


def _describe(fault: ErrorDetails, values: Any) -> str:
    *way, last = fault["loc"]
    place = _place(fault["loc"], values)
    if fault["type"] == "missing":
        return f"`{_place(way, values)}` needs a `{last}`."
    if fault["type"] == "extra_forbidden":
        table = next((_TABLES[str(key)] for key in reversed(way) if key in _TABLES), tables.AgentTable)
        if table is not tables.AgentTable and last in tables.AgentTable.model_fields:
            hint = "If it is the agent's, move it above this [table], which takes every line after it."
        else:
            hint = suggest(_MEANT.get(str(last), str(last)), table.model_fields)
        return f"`{place}` is not a key that can be there. {hint}"
    if expected := _EXPECTED.get(fault["type"]):
        return f"`{place}` must be {expected}, not {to_json(fault['input']).decode():.80}."
    reason = fault["ctx"]["error"] if fault["type"] == "value_error" else f"{fault['msg']}."
    return f"`{place}` is invalid. {reason}"


def _place(keys: Sequence[str | int], value: Any) -> str:
    """The keys as they are in the file, without pydantic's names for the members of a union."""
    place = ""
    for key in keys:
        if isinstance(value, dict) and key in value:
            place, value = f"{place}.{key!s:.80}", value[key]
        elif isinstance(value, list) and isinstance(key, int):
            place, value = f"{place}[{key}]", value[key]
    return place.removeprefix(".")
