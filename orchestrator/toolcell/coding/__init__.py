"""Ready-made tools with which a model runs code and works on the job's files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from toolcell.coding.toolset.limits import LIMITS
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.bundles import Options, pack_files
from toolcell_runtime.bundles.metadata import parse_packages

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
    image: str | None
    timeout: float
    memory: int | str
    disk: int | str

    def pack(self, **options: Unpack[Options]) -> tuple[ToolsetSource, bytes]:
        folder = Path(__file__).with_name("toolset")
        sources = {file.name: file.read_bytes() for file in folder.glob("*.py")}
        sources["choices.py"] += (
            f"TIMEOUT_SECONDS, MEMORY_BYTES, DISK_BYTES = {self.timeout, self.memory, self.disk}\n"
            f"PACKAGES = {self.packages!r}\n"
        ).encode()
        # This file never runs. It is there because a sandbox preloads whatever its toolset's files import.
        sources["ahead.py"] = "".join(f"import {_module_of(package)}\n" for package in self.packages).encode()
        options["image"] = options.get("image") or self.image
        source, archive = pack_files("code", sources, **options)
        return source.model_copy(update={"dependencies": self.packages}), archive


def code_tools(
    packages: Iterable[str] = (),
    *,
    image: str | None = None,
    timeout: float = LIMITS["timeout"],
    memory: int | str = LIMITS["memory"],
    disk: int | str = LIMITS["disk"],
) -> CodeTools:
    """Tools to run Python and shell commands, and to read, write, edit and list files. None has a network.

    Args:
        packages: What the code can import, such as `["pandas", "matplotlib>=3.9"]`.
        image: An image that has other programs, within the operator's list.
        timeout: Seconds for one call.
        memory: For one call.
        disk: The most that the workspace may hold.
    """
    return CodeTools(parse_packages(packages, "pandas>=2"), image, timeout, memory, disk)


def _module_of(requirement: str) -> str:
    """A guess at the package's module. If it is wrong, the package is not preloaded, so calls are slower."""
    name = re.split(r"[^\w.-]", requirement)[0].lower().replace("-", "_")
    return _MODULES.get(name, name)
