"""The last step in building a sandbox's image. It runs there as a script, and imports no dependency."""

import compileall
import re
import shutil
import site
import sys
from contextlib import suppress
from pathlib import Path
from py_compile import PycInvalidationMode


def expose_packages(runner: str, packages: str) -> None:
    """Put the toolset's packages on the path of the image's Python, and so of no virtual environment.

    Root is left out, because the supervisor must never have a dependency on its path.
    """
    paths = [runner, packages, f"{runner}/toolcell_runner/template/path"]
    folder = Path(site.getsitepackages()[0])
    folder.mkdir(parents=True, exist_ok=True)
    # When Python reads this file, `folder` is last on the path. The toolset's versions go before the image's.
    (folder / "00-toolcell.pth").write_text(
        "import os, site, sys; "
        f"os.getuid() and (sys.path.__setitem__(slice(-1, -1), {paths!r}), site.addsitedir({packages!r}))\n"
    )


def pin_scripts(packages: str) -> None:
    """A console script needs the image's Python, also while a virtual environment is active."""
    for script in filter(Path.is_file, Path(packages).glob("bin/*")):
        first_line, _, rest = script.read_bytes().partition(b"\n")
        if first_line == b"#!/usr/bin/env python3":
            script.write_bytes(f"#!{sys.executable}\n".encode() + rest)


def link_npm_programs(node_modules: str, packages: str) -> None:
    """They join the console scripts, which are on a tool's path and never on root's."""
    for program in Path(node_modules).glob(".bin/*"):
        (folder := Path(packages, "bin")).mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (folder / program.name).symlink_to(program)


def expose_npm_packages(node_modules: str) -> None:
    """Node's `import` looks only in the folders above a script, and ignores NODE_PATH."""
    if Path(node_modules).exists():
        with suppress(FileExistsError):
            Path("/node_modules").symlink_to(node_modules)


def add_user(uid: int, home: str) -> None:
    """Programs such as ssh take the home folder from /etc/passwd, and not from HOME."""
    passwd = Path("/etc/passwd")
    others = re.sub(r"(?m)^nobody:.*\n?", "", passwd.read_text() if passwd.exists() else "")
    passwd.write_text(f"{others}nobody:x:{uid}:{uid}:nobody:{home}:/bin/sh\n")


def name_git_author() -> None:
    """Git refuses to commit without one. The image's own settings come later in the file, and so win."""
    config = Path("/etc/gitconfig")
    own = config.read_bytes() if config.exists() else b""
    config.write_bytes(b"[user]\n\tname = toolcell\n\temail = toolcell@localhost\n" + own)


def redirect_var_tmp(scratch: str) -> None:
    """Some programs always write there."""
    if not (folder := Path("/var/tmp")).is_symlink():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(exist_ok=True)
        folder.symlink_to(scratch)


def extend_login_path(folders: str) -> None:
    """A login shell resets PATH."""
    Path("/etc/profile.d").mkdir(exist_ok=True)
    Path("/etc/profile.d/toolcell.sh").write_text(f"PATH={folders}:$PATH\n")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from toolcell_proto.wire.layout import NODE, NODE_MODULES, PACKAGES, RUNNER, SCRATCH, TOOL_UID, USER_BASE

    if not compileall.compile_dir(RUNNER, quiet=1, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH):
        sys.exit(1)
    expose_packages(RUNNER, PACKAGES)
    pin_scripts(PACKAGES)
    link_npm_programs(NODE_MODULES, PACKAGES)
    expose_npm_packages(NODE_MODULES)
    add_user(TOOL_UID, SCRATCH)
    redirect_var_tmp(SCRATCH)
    extend_login_path(f"{USER_BASE}/bin:{PACKAGES}/bin" + f":{NODE}/bin" * Path(NODE).exists())
    name_git_author()
