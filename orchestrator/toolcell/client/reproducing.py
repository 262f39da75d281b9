"""Refuses a function that would behave differently in a sandbox than in this program.

A sandbox gets a tool by importing its file. It reports digests of the variables that the tool can reach, and
they are compared here with the program's own. No value leaves the program, not even as a digest.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolcell.client.source_hints import Hints, read_hints
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import ErrorKind
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.tools import ToolsetSpec, ToolSpec
from toolcell_runner.authoring import Tool
from toolcell_runner.authoring.fingerprint import BUNDLED, Address, Fingerprint, digest
from toolcell_runner.authoring.origin import Program
from toolcell_runner.authoring.tools import FINGERPRINT_TOOL
from toolcell_runner.authoring.wrapping import outermost

Digests = dict[str, list[str]]

_SET_BY_A_SANDBOX = ("HOME", "PATH", "LANG", "TMPDIR")
_REMEDY = (
    "at the top level of the file, outside the `__main__` guard. "
    "Pass what varies as context=, which a tool reads from its ToolContext."
)
_IF_HARMLESS = "If the difference does not matter, give the agent client.load(path) in place of the function."


def program_of(tool: Tool, given: Callable[..., Any]) -> Program:
    """The files to send to the sandbox. `given` is what the agent was handed, which may wrap the tool."""
    made_late = LoadError(
        f"{tool.name} was made or wrapped while the program ran, so importing its file in the sandbox does "
        f"not define it as it is here. Define it {_REMEDY}"
    )
    if not tool.origin:
        raise made_late
    program, line = tool.origin
    if program.path not in program.sources:
        raise LoadError(
            f"{tool.name} has no source file to send to the sandbox, as happens in a notebook or at "
            "a prompt. Save it in a .py file, and import it from there."
        )
    is_wrapped = getattr(given, "__func__", given) not in (tool.function, outermost(tool.function))
    if is_wrapped or line in read_hints(program.sources[program.path]).guarded_lines:
        raise made_late
    for path, imported in list(program.sources.items()):
        with suppress(OSError, SyntaxError, ValueError):
            text = path.read_bytes()
            if text == imported or read_hints(text).syntax == read_hints(imported).syntax:
                continue
        raise LoadError(
            f"{path} has changed since this program imported it, so the sandbox would run other code. "
            "Restart the program, or load the file as it is now with client.load(path)."
        )
    return program


async def require_same_state(tool: Tool, program: Program, toolset: AsyncToolset) -> None:
    there = await _observe(toolset, tool.name, program, again=False)
    program.bundled = there.get(BUNDLED, [])
    fingerprint, hints = Fingerprint(tool, program), _hints_for(program)
    makers = {"", *fingerprint.functions}
    renewed = {name for each in hints.values() for maker in makers for name in each.renewed.get(maker, ())}
    renewed |= {f"${name}" for name in (*_SET_BY_A_SANDBOX, *tool.spec.permissions.secrets)}

    def is_assigned(address: Address, name: str) -> bool:
        return any(
            name in each.modified or (name in each.rebound and address[:2] == (path.name, name))
            for path, each in hints.items()
        )

    for address, here in fingerprint.variables.items():
        digests, name = there.get(digest(address)), _name_in(address)
        if digests is None or any(not is_assigned(address, each) for each in renewed & {*address}):
            continue
        is_replaced = id(here.value) not in program.objects and is_assigned(address, name)
        if not set(digests).isdisjoint(here.digests):
            differs = here.is_opaque and is_replaced and address[-1] == name  # Another client of that type.
        elif address[-1] == "__cached__":
            differs = is_assigned(address, name)  # As after `settings()["mode"] = "live"`.
        else:  # What differs between two imports, as a random number does, is not the program's doing.
            again = await _observe(toolset, tool.name, program, again=True)
            differs = is_replaced or again.get(digest(address)) == digests
        if differs:
            raise LoadError(_explain(tool, program, name))


async def _observe(toolset: AsyncToolset, name: str, program: Program, *, again: bool) -> Digests:
    """Ask a sandbox that has no permission at all, once for each version of the files."""
    key = toolset.spec.source.id, name, again
    if key not in program.observed:
        probe = ToolSpec(name=FINGERPRINT_TOOL)
        if (memory_bytes := toolset.only(name).tools[0].memory_bytes) > probe.memory_bytes:
            probe = ToolSpec(name=FINGERPRINT_TOOL, memory_bytes=memory_bytes)
        spec = ToolsetSpec(source=toolset.spec.source, tools=(probe,))
        prober = AsyncToolset(toolset.services, spec, toolset.archive)
        result = await prober.call(probe.name, {"name": name, "again": again})
        if error := result.error:
            kind = UnavailableError if error.kind is ErrorKind.UNAVAILABLE else LoadError
            raise kind(f"{name} could not be compared with its copy in a sandbox. {error.message[:2000]}")
        try:
            program.observed[key] = TypeAdapter(Digests).validate_python(result.output)
        except ValidationError:
            raise LoadError(f"What the sandbox sent back for {name} is not a fingerprint.") from None
    return program.observed[key]


def _hints_for(program: Program) -> dict[Path, Hints]:
    hints = {path: read_hints(text) for path, text in list(program.sources.items()) if path.suffix == ".py"}
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").absolute()
    if script not in hints:
        with suppress(OSError, SyntaxError, ValueError):
            hints[script] = read_hints(script.read_bytes(), is_script=True)
    return hints


def _name_in(address: Address) -> str:
    """The innermost variable or attribute. A dict's keys are values, which may be secret."""
    return next(part for part in reversed(address) if not re.match(r"\[|__\w+__$", part))


def _explain(tool: Tool, program: Program, name: str) -> str:
    if name.startswith("$"):
        return (
            f"{tool.name} depends on the environment variable {name[1:]}, which the sandbox does not have. "
            f"Give the agent client.load(path, env={{{name[1:]!r}: ...}}) in place of the function. "
            f"Pass what varies from job to job as context=, and declare a secret as one. {_IF_HARMLESS}"
        )
    subject = f"has the option {name[1:]}=, which is" if name[0] == "@" else f"uses `{name}`, which is"
    return (
        f"{tool.name} {subject} not the same in the sandbox as here. The sandbox imports {program.path.name} "
        "afresh, without this program's later changes, environment variables, command line and data files. "
        f"Set the value {_REMEDY} For data files, load their folder. {_IF_HARMLESS}"
    )
