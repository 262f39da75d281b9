"""What an MCP server's command means: which packages to install ahead, and what to start. It does no I/O."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from toolcell_proto.errors import UsageError

Command = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_PYTHON = re.compile(r"py|pythonw?(3(\.\d+)?)?")
_PYTHON_PACKAGE = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[\w.,\s-]*\])?\s*(?:@([\w.!+*]+)|([<>=!~][^/]*))?")
_NPM_PACKAGE = re.compile(r"((?:@[\w-][\w.-]*/)?\w[\w.-]*)(@[^/:]+)?")
_LIKE_NPX = (["npx"], ["pnpx"], ["bunx"], ["npm", "exec"], ["pnpm", "dlx"], ["yarn", "dlx"], ["bun", "x"])

# Each launcher's options: those that take a value, and those that take none and change nothing in a sandbox.
_UV_OPTIONS = (
    "--from --spec --with -w --directory --project --python -p --prerelease --refresh-package --link-mode",
    "-q --quiet -v --verbose -n --no-cache --no-cache-dir --refresh --reinstall -U --upgrade --isolated "
    "--native-tls --offline --no-progress --frozen --locked --no-sync --no-dev --no-project --active "
    "--script",
)
_NPX_OPTIONS = (
    "--package -p --loglevel",
    "-y --yes -q --quiet -s --silent --no --no-install --prefer-online --prefer-offline --offline --bun",
)


class Launch(NamedTuple):
    kind: Literal["program", "script", "module", "node", "npm"]
    target: str
    """A program, a Python script or module, a script for Node, or the npm package whose program to run."""
    arguments: tuple[str, ...] = ()
    runner: tuple[str, ...] = ()
    """What comes before a script or a module, such as `python3 -u` or `mcp run`."""
    dependencies: tuple[str, ...] = ()
    npm_packages: tuple[str, ...] | None = None
    project: str | None = None
    """The folder of a Python project, in which uv would look for the target."""

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", self.target)[-1] or self.target


def split_command(command: Command) -> list[str]:
    try:
        if isinstance(command, str):
            words = shlex.split(command)
        else:
            words = [os.fspath(word) for word in ([command] if isinstance(command, os.PathLike) else command)]
        if not (words and words[0]):
            raise ValueError("it is empty")
        if b"\0" in "".join(words).encode():
            raise ValueError("it holds a NUL")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The MCP server's command cannot be used ({error}). Give one such as `uvx mcp-server-time`."
        ) from None
    return words


def parse_command(command: Command) -> Launch:
    """Raises UsageError for a command that no sandbox could run."""
    words = split_command(command)
    if _program(words[0]) == "cmd" and words[2:] and words[1].lower() == "/c":
        words = split_command(words[2:] if words[3:] else words[2].replace("\\", "/"))
    program, rest = _program(words[0]), words[1:]
    if program in ("docker", "podman", "nerdctl"):
        raise UsageError(
            f"A sandbox cannot run {program}, which would give it the whole machine. Use the server's uvx or "
            "npx command, or give load_mcp its image with image=."
        )
    if program == "uvx":
        return _parse_uv(["tool", "run", *rest])
    if program == "pipx" and rest[:1] == ["run"]:
        return _parse_uv(["tool", *rest])
    if program == "uv":
        return _parse_uv(rest)
    for launcher in _LIKE_NPX:
        if [program, *rest][: len(launcher)] == launcher:
            return _parse_npx(words[len(launcher) :])
    return _parse_program(words)


def _parse_program(words: list[str]) -> Launch:
    program, rest = _program(words[0]), words[1:]
    if words[0].endswith(".py"):
        return Launch("script", words[0], tuple(rest), ("python3",))
    if program in ("mcp", "fastmcp") and rest[1:] and rest[0] == "run" and rest[1].endswith(".py"):
        return Launch("script", rest[1], tuple(rest[2:]), (program, "run"))
    at = next((at for at, word in enumerate(rest) if word == "-m" or not word.startswith("-")), len(rest))
    flags, rest = rest[:at], rest[at:]
    if _PYTHON.fullmatch(program) and rest:
        python = ("python3", *(flag for flag in flags if not flag.startswith("-3")))  # As in `py -3.12`.
        if rest[0] == "-m" and rest[1:]:
            return Launch("module", rest[1], tuple(rest[2:]), (*python, "-m"))
        if rest[0].endswith(".py"):
            return Launch("script", rest[0], tuple(rest[1:]), python)
    if program == "node" and rest and re.search(r"\.[cm]?[jt]s$", rest[0]):
        return Launch("node", rest[0], tuple(rest[1:]), ("node", *flags))
    return Launch("program", words[0], tuple(words[1:]))


def _parse_uv(words: list[str]) -> Launch:
    options: dict[str, list[str]] = defaultdict(list)
    words = _take_options("uv", words, options, *_UV_OPTIONS)
    is_tool = words[:2] == ["tool", "run"]
    if not (is_tool or words[0] == "run"):
        raise UsageError("Of uv's commands, only `uv run`, `uv tool run` and `uvx` start a server.")
    words = _take_options("uv", words[2 if is_tool else 1 :], options, *_UV_OPTIONS)
    extras = (part for value in options["--with"] + options["-w"] for part in _split_packages(value))
    packages = [_python_package(text)[1] for text in extras]
    project = (options["--project"] or options["--directory"] or ["."])[-1]
    if not is_tool:
        launch = _parse_program(["python", *words] if words[0] == "-m" else words)
        return launch._replace(dependencies=tuple(packages), project=project)
    if not (sources := options["--from"] + options["--spec"]):
        name, package = _python_package(words[0])
        return Launch("program", name, tuple(words[1:]), dependencies=(*packages, package))
    if re.match(r"[./~]|[A-Za-z]:[/\\]", sources[-1]):
        return _parse_program(words)._replace(dependencies=tuple(packages), project=sources[-1])
    return _parse_program(words)._replace(dependencies=(*packages, _python_package(sources[-1])[1]))


def _parse_npx(words: list[str]) -> Launch:
    options: dict[str, list[str]] = defaultdict(list)
    target, *arguments = _take_options("npx", words, options, *_NPX_OPTIONS)
    if arguments[:1] == ["--"]:
        del arguments[0]
    if packages := sorted(options["--package"] + options["-p"]):
        for package in packages:
            _npm_name(package)
        return Launch("program", target, tuple(arguments), npm_packages=tuple(packages))
    return Launch("npm", _npm_name(target), tuple(arguments), npm_packages=(target,))


def _take_options(
    launcher: str, words: list[str], options: dict[str, list[str]], with_value: str, ignored: str
) -> list[str]:
    """Move the leading options into `options`, and return the words that follow. There is at least one."""
    rest = iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if word == "-m" or (word and not word.startswith("-")):
            return [word, *rest]
        if name in with_value.split():
            options[name].append(value if has_value else next(rest, ""))
        elif name not in (*ignored.split(), "--"):
            raise UsageError(
                f"{launcher}'s option {name[:40]!r} cannot be used: toolcell installs a server's packages "
                "itself, by name, from the operator's index. Leave the option out."
            )
    raise UsageError(f"The {launcher} command names nothing to run. Add the server's package or script.")


def _program(word: str) -> str:
    """The same for `npx`, `/usr/local/bin/npx` and `C:\\nodejs\\npx.cmd`."""
    return re.sub(r"\.(exe|cmd|bat)$", "", re.split(r"[/\\]", word)[-1].lower())


def _split_packages(text: str) -> list[str]:
    """At the commas between packages, and not those in `a[b,c]` or `a>1,<2`."""
    return re.split(r",\s*(?=[A-Za-z])(?![^\[]*\])", text)


def _python_package(text: str) -> tuple[str, str]:
    """Its name, and the requirement as pip would take it."""
    if not (parts := _PYTHON_PACKAGE.fullmatch(text)):
        raise _not_a_package(text)
    name, extras, version, specifier = parts.groups("")
    return name, name + extras + (specifier if version in ("", "latest") else f"=={version}")


def _npm_name(text: str) -> str:
    if not (parts := _NPM_PACKAGE.fullmatch(text)):
        raise _not_a_package(text)
    return parts[1]


def _not_a_package(text: str) -> UsageError:
    shown = re.sub(r"(?<=://).*@", "", text)[:100]  # A URL may hold a login.
    return UsageError(
        f"{shown!r} is not a package's name, and a sandbox installs only from the operator's index. "
        "Name the published package, or clone the server and run that copy with `uv --directory DIR run` "
        "or `node`."
    )
