"""Images made from this machine's own programs, in place of official ones that Docker does not hold."""

import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.support.components import missing
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.engine.connection import base_image_name, find_image
from toolcell_workers.engine.images.debian_base import build_debian_base
from toolcell_workers.engine.images.npm import DEBIAN_NODE_BASE

_IN_EVERY_BASE = re.compile(r"lib(c|m|dl|rt|pthread|resolv)\.so")


def base_image(engine, for_code=False):
    name = base_image_name(engine, load_settings().base_image, for_code=for_code)
    return name if find_image(engine, name) else missing(f"There is no {name}. Run scripts/setup.")


def programs_image(engine):
    """The code tools' base, which has git, curl and pip."""
    return base_image(engine, for_code=True)


def node_image(engine):
    """A base with Debian's Node. Building it takes over a minute, so only slow tests may ask for it."""
    if not find_image(engine, DEBIAN_NODE_BASE):
        build_debian_base(DEBIAN_NODE_BASE, ["npm"])
    return DEBIAN_NODE_BASE


def compiler_image(engine):
    """As slow to build as `node_image`."""
    tag = "toolcell-test-base:compiler"
    if not find_image(engine, tag):
        build_debian_base(tag, ["build-essential", "python3-dev"])
    return tag


def build_image(engine, tag, folder, **arguments):
    """Build the folder's Dockerfile with no network."""
    with tempfile.TemporaryFile() as context:
        with tarfile.open(fileobj=context, mode="w", dereference=True) as archive:
            archive.add(folder, ".")
        context.seek(0)
        options = {"custom_context": True, "forcerm": True, "network_mode": "none", "timeout": 300}
        engine.images.build(fileobj=context, tag=tag, buildargs=arguments, **options)
    return tag


def image_of_programs(engine, tag, names, last_lines=""):
    if find_image(engine, tag):
        return tag
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in ("bin", "lib"):
            (folder / "local" / part).mkdir(parents=True)
        for name in names:
            program = shutil.which(name) or missing(f"{name} is not on the path.")
            shutil.copy(program, folder / "local/bin" / name)
            linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
            for library, path in re.findall(r"(\S+) => (/\S+)", linked):
                if not _IN_EVERY_BASE.match(library):
                    shutil.copy(path, folder / "local/lib" / library)
        (folder / "Dockerfile").write_text(
            f"FROM {base_image(engine)}\nCOPY local /usr/local\n"
            f"ENV LD_LIBRARY_PATH=/usr/local/lib\n{last_lines}"
        )
        return build_image(engine, tag, folder)


def redis_image(engine):
    official = Settings().redis_image
    if find_image(engine, official):
        return official
    return image_of_programs(engine, "toolcell-test-redis", ["redis-server", "redis-cli"])
