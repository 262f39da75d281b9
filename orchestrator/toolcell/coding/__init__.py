"""Ready-made tools with which a model runs code and works on files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, Unpack

from toolcell.coding.checks import check_grants, check_seconds, check_size
from toolcell.coding.stubs import Stubs
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES, TIMEOUT_SECONDS
from toolcell_proto.fields import check_fields
from toolcell_proto.tools import APPROVAL_SECONDS, ToolsetSource
from toolcell_runtime.bundles import Options, pack_files
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.bundles.metadata import parse_packages

_ONLY_CLEAN = ("execution.py", "preloading.py", "programs.py", "script.py")
_ONLY_SESSION = ("kernel/", "session/")
_ONLY_CALLING = ("calls.py", "relay.py")
_KERNEL_PACKAGES = ("cloudpickle<4,>=3", "ipython", "pip")
# IPython requires Jedi, which the kernel never uses. Later releases have 4,000 more files, which make the
# image much slower to build. The user's packages might need one of those, so this is only for having none.
_SMALL_JEDI = "jedi<0.20"
_MODULES = {
    "beautifulsoup4": "bs4",
    "matplotlib": "matplotlib.pyplot",
    "opencv_python_headless": "cv2",
    "pillow": "PIL.Image",
    "python_docx": "docx",
    "python_dotenv": "dotenv",
    "pyyaml": "yaml",
    "scikit_image": "skimage",
    "scikit_learn": "sklearn",
}


@dataclass(frozen=True)
class CodeTools:
    packages: tuple[str, ...]
    grants: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    image: str | None
    timeout_seconds: float
    memory_bytes: int
    disk_bytes: int
    is_session: bool = False
    calls: tuple[Any, ...] = ()
    """Toolsets and `@tool` functions. Loading replaces them with `stubs`."""
    approval_seconds: float = APPROVAL_SECONDS
    stubs: Stubs = Stubs()  # noqa: RUF009  (It is immutable.)

    def as_session(self) -> Self:
        """The form that a job or an MCP connection uses, in which state lasts between calls."""
        return replace(self, is_session=True)

    def granted(self, grants: Iterable[str]) -> Self:
        """Of an agent's grants, the code tools take only `packages`. The rest are for its own functions."""
        return (
            replace(self, grants=check_grants([*self.grants, "packages"])) if "packages" in grants else self
        )

    def pack(self, **options: Unpack[Options]) -> tuple[ToolsetSource, bytes]:
        options["image"] = options.get("image") or self.image
        env = check_env(dict(self.env) | check_env(options.pop("env", None)))
        source, archive = _pack(replace(self, env=()), **options)
        return ToolsetSource.model_validate(source.model_dump() | {"env": env}), archive


def code_tools(
    packages: Iterable[str] = (),
    *,
    allow: Iterable[str] = (),
    env: Mapping[str, str] | None = None,
    calls: Iterable[Any] = (),
    approval_timeout: float = APPROVAL_SECONDS,
    image: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    memory: int | str = MEMORY_BYTES,
    disk: int | str = DISK_BYTES,
) -> CodeTools:
    """Tools to run Python and shell commands, and to read, write, edit, list and search files.

    In an agent they are a session, whose state lasts through the job. From `client.load`, each call is clean.

    Args:
        packages: What the code can import, such as `["pandas", "matplotlib>=3.9"]`.
        allow: `network`, `network:HOST[:PORT]` or `packages`. Without these, the code reaches nothing.
            Also `secret:NAME`, if the operator has bound that secret to hosts.
        env: Environment variables. The model can read them, so they are not for secrets.
        calls: Toolsets and `@tool` functions, which the code can call as Python functions.
        approval_timeout: Seconds for which one of those calls waits for a person's approval.
        image: An image that has other programs, within the operator's list.
        timeout: Seconds for one call.
        memory: For a session, or for one clean call.
        disk: The most that the workspace may hold.
    """
    check_fields("", [("image", image), ("memory", str(memory)), ("disk", str(disk))])
    return CodeTools(
        parse_packages(packages, "pandas>=2"),
        check_grants(allow),
        tuple(check_env(env).items()),
        image,
        check_seconds(timeout),
        check_size("memory", memory),
        check_size("disk", disk),
        calls=_list_callees(calls),
        approval_seconds=check_seconds(approval_timeout, "approval_timeout"),
    )


def _list_callees(calls: Any) -> tuple[Any, ...]:
    """Takes one item or several. A loaded `mcpServers` file counts as one toolset for each server."""
    items = calls if isinstance(calls, Iterable) and not isinstance(calls, str) else [calls]
    return tuple(each for item in items for each in (item if hasattr(item, "write_back") else [item]))


@lru_cache(maxsize=32)
def _pack(tools: CodeTools, **options: Unpack[Options]) -> tuple[ToolsetSource, bytes]:
    left_out: tuple[str, ...]
    folder, left_out = Path(__file__).with_name("toolset"), _ONLY_CLEAN if tools.is_session else _ONLY_SESSION
    left_out += () if tools.stubs.text else _ONLY_CALLING
    files = {
        str(file.relative_to(folder)): file for end in ("py", "bash") for file in folder.rglob(f"*.{end}")
    }
    sources = {name: file.read_bytes() for name, file in files.items() if not name.startswith(left_out)}
    sources |= {name: text.encode() for name, text in _write_files(tools).items()}
    source, archive = pack_files("code", sources, **options)
    extra = _KERNEL_PACKAGES if tools.is_session else ("pip",) * ("packages" in tools.grants)
    if tools.is_session and not tools.packages:
        extra += (_SMALL_JEDI,)
    fields = {"has_kernel": tools.is_session, "preload": True}
    fields["bound_secrets_only"] = any(grant.startswith("secret:") for grant in tools.grants)
    return source.model_copy(
        update={"dependencies": tuple(sorted({*tools.packages, *extra})), **fields}
    ), archive


def _write_files(tools: CodeTools) -> dict[str, str]:
    """The source files that carry the caller's choices into a sandbox."""
    hosts = [grant.removeprefix("network:") for grant in tools.grants if grant.startswith("network:")]
    access = {"network": "network" in tools.grants or hosts, "packages": "packages" in tools.grants}
    access["secrets"] = [
        grant.removeprefix("secret:") for grant in tools.grants if grant.startswith("secret:")
    ]
    choices = {
        "IS_SESSION": tools.is_session,
        "TIMEOUT_SECONDS": tools.timeout_seconds,
        "MEMORY_BYTES": tools.memory_bytes,
        "DISK_BYTES": tools.disk_bytes,
        "PACKAGES": tools.packages,
        "ACCESS": {field: value for field, value in access.items() if value},
        "STUBS": tools.stubs.text,
        "FUNCTIONS": tools.stubs.functions,
        "CLASSES": tools.stubs.classes,
    }
    return {
        "choices.py": "".join(f"{name} = {value!r}\n" for name, value in choices.items()),
        # This file never runs. It is there because a sandbox preloads whatever its toolset's files import.
        "ahead.py": "".join(f"import {_module_of(package)}\n" for package in tools.packages),
    }


def _module_of(requirement: str) -> str:
    """A guess at the package's module. If it is wrong, the package is not preloaded, so calls are slower."""
    name = re.split(r"[^\w.-]", requirement)[0].lower().replace("-", "_")
    return _MODULES.get(name, name)
