"""The tools of a build's sandbox, which run packages' own set-up code.

That code has this file's user, so the worker trusts nothing that is sent from here.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from toolcell_proto.limits import MB
from toolcell_proto.wire.allowlist import PACKAGE_INDEX
from toolcell_proto.wire.layout import SCRATCH
from toolcell_runner.authoring import ToolFailure
from toolcell_runner.template.channel import ask

_OUTPUT = Path(SCRATCH, "output")
_LOG = Path(SCRATCH, "build.log")
_LOG_LINES = 40
# These would push the cause of a failure out of the last lines. Python's innermost frame is kept.
_STACK_FRAMES = re.compile(
    r'(?m)^( *)File ".*", line \d+.*\n(?:\1 +.*\n)*(?=\1File ")|^(?:gyp ERR! stack)? +at .*\n|^gyp info .*\n'
)
_CHUNK_BYTES = 4 * MB


def wheel(packages: list[str], seconds: float) -> list[dict[str, Any]]:
    """Build Python packages from their source distributions."""
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--use-pep517", "--verbose"]
    return _build([*pip, f"--wheel-dir={_OUTPUT}", "--", *packages], seconds)


def npm(packages: list[str], seconds: float) -> list[dict[str, Any]]:
    """Install npm packages side by side, as npx does."""
    prefix = Path(shutil.which("node") or "/").resolve().parent.parent
    if (prefix / "include/node").is_dir():  # Or node-gyp would try to download these headers.
        os.environ["npm_config_nodedir"] = str(prefix)  # noqa: SIM112
    options = [
        f"--prefix={_OUTPUT}",
        f"--registry=http://{PACKAGE_INDEX.name}/",
        "--replace-registry-host=always",  # A package's shrinkwrap names the registry of its author.
        *(
            "--ignore-scripts=false",
            "--foreground-scripts",
            "--fetch-retries=1",
            "--fetch-retry-mintimeout=1000",
        ),
        *("--no-audit", "--no-fund", "--no-update-notifier", "--no-package-lock"),
    ]
    return _build(["npm", "install", *options, "--", *packages], seconds)


def _build(command: list[str], seconds: float) -> list[dict[str, Any]]:
    _OUTPUT.mkdir()
    with _LOG.open("wb") as log:
        try:
            status = subprocess.run(command, stdout=log, stderr=log, timeout=seconds).returncode
            failure = f"It exited with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            failure = "It ran out of time"
    if failure:
        with _LOG.open("rb") as log:
            log.seek(max(0, _LOG.stat().st_size - 65536))
            lines = _STACK_FRAMES.sub("", log.read().decode(errors="replace")).splitlines()[-_LOG_LINES:]
        raise ToolFailure("\n".join([f"{failure}. The end of its log:", *lines]))
    return _send_output()


def _send_output() -> list[dict[str, Any]]:
    """The files' contents go to the worker end to end, and the result says how to cut them apart."""
    entries, unsent = [], bytearray()
    for path in sorted(_OUTPUT.rglob("*")):
        entry: dict[str, Any] = {"path": str(path.relative_to(_OUTPUT))}
        if path.is_symlink():
            target = path.readlink()
            if target.is_relative_to(_OUTPUT):  # The folder will have another place in the image.
                target = Path(os.path.relpath(target, path.parent))
            entries.append(entry | {"kind": "link", "target": str(target)})
        elif path.is_dir():
            entries.append(entry | {"kind": "folder"})
        elif path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    unsent += chunk
                    if len(unsent) >= _CHUNK_BYTES:
                        ask("output", bytes(unsent))
                        unsent.clear()
                kind = "program" if path.stat().st_mode & 0o100 else "file"
                entries.append(entry | {"kind": kind, "size": file.tell()})
    ask("output", bytes(unsent))
    return entries
