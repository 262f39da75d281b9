"""Installs dependencies as pip would, building those that have no wheel.

uv chooses the versions on the worker, where it may use only wheels. For each release that it passes over
and that has a source distribution, it is offered an empty wheel. If it chooses that, a sandbox builds the
real one. So a sandbox builds one release that is really wanted, and can add nothing but a wheel of that.
"""

import asyncio
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_workers.engine.images.interpreter import Interpreter
from toolcell_workers.engine.images.output import MAX_BUILD_SECONDS, Build, BuildError
from toolcell_workers.engine.images.wheels import Release, run_uv, unpack_wheels

if TYPE_CHECKING:
    from toolcell_workers.network.listings import Link

MAX_BUILDS = 50
_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def install_packages(
    dependencies: Sequence[str],
    interpreter: Interpreter,
    target: Path,
    uv_options: Sequence[str],
    run: Build | None,
) -> None:
    if run is None or os.environ.get("UV_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        return unpack_wheels(dependencies, interpreter, target, uv_options)
    uv = partial(run_uv, dependencies, interpreter, target, uv_options)
    resolution = uv()
    pages: dict[str, list[Link]] = {}
    if not _with_sources(resolution.passed_over, interpreter, pages):
        if resolution.failure:
            raise resolution.failure
        return None

    with_wheels = {release.name: release for release in resolution.chosen}
    shutil.rmtree(target)
    deadline = time.monotonic() + MAX_BUILD_SECONDS
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folders = empty, built = Path(scratch, "empty"), Path(scratch, "built")
        for folder in folders:
            folder.mkdir()
        offered: dict[Release, Path] = {}
        done: set[Release] = set()
        while True:
            if new := _with_sources(resolution.passed_over, interpreter, pages) - offered.keys():
                offered |= {release: _write_empty_wheel(release, empty) for release in new}
            elif release := next((each for each in resolution.chosen if each in offered.keys() - done), None):
                if len(done) >= MAX_BUILDS:
                    raise LoadError(
                        f"Over {MAX_BUILDS} of the dependencies have no wheel, which is the limit."
                    )
                _build_wheel(release, run, built, deadline - time.monotonic(), with_wheels.get(release.name))
                offered[release].unlink()
                done.add(release)
            else:
                break
            if time.monotonic() > deadline:
                raise LoadError(f"Building the dependencies took over {MAX_BUILD_SECONDS} s, the limit.")
            resolution = uv(folders, dry_run=True)
            if unfit := done & resolution.passed_over.keys():
                raise BuildError(f"The wheel that was built of {min(unfit)} does not fit the image's Python.")
        if failure := resolution.failure or uv([built]).failure:
            raise LoadError(str(failure).replace(scratch, ""))
    return None


def _build_wheel(release: Release, run: Build, folder: Path, seconds: float, older: Release | None) -> None:
    try:
        with run("wheel", [str(release)], seconds) as (entries, contents):
            if len(entries) != 1 or not _is_wheel_of(release, entries[0].path):
                raise BuildError(f"The build of {release} made something other than its one wheel.")
            with (folder / entries[0].path).open("wb") as wheel:
                shutil.copyfileobj(contents, wheel)
    except BuildError as failure:
        if older:
            raise BuildError(f'{failure}\nTo use a release that has a wheel, list "{older}".') from None
        raise


def _is_wheel_of(release: Release, filename: str) -> bool:
    with suppress(ValueError):
        return parse_wheel_filename(filename)[:2] == (release.name, Version(release.version))
    return False


def _write_empty_wheel(release: Release, folder: Path) -> Path:
    stem = f"{release.name.replace('-', '_')}-{release.version}"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {release.name}\nVersion: {release.version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", _WHEEL)
    return path


def _with_sources(
    releases: Mapping[Release, bool], interpreter: Interpreter, pages: dict[str, list["Link"]]
) -> set[Release]:
    """Those that pip would build. `pages` keeps what the index has said."""
    if unread := {release.name for release in releases} - pages.keys():
        pages |= asyncio.run(_read_pages(sorted(unread)))
    return {
        release
        for release, is_pinned in releases.items()
        for link in pages[release.name]
        if (is_pinned or not link.yanked) and _is_source_of(release, link, interpreter.version)
    }


def _is_source_of(release: Release, link: "Link", python: str) -> bool:
    with suppress(ValueError):
        is_same = parse_sdist_filename(link.filename)[1] == Version(release.version)
        return is_same and SpecifierSet(link.requires_python or "").contains(python)
    return False


async def _read_pages(projects: Sequence[str]) -> dict[str, list["Link"]]:
    # Imported here, because its libraries would slow a worker's start.
    from toolcell_workers.network.packages import Failure, PackageProxy

    async def read(project: str) -> list["Link"]:
        try:
            return await index.list_files(project)
        except Failure as failure:
            if failure.is_passing:
                raise UnavailableError(f"{failure}.") from None
            return []  # No build could fetch it either.

    index = PackageProxy(lambda _: None)
    try:
        return dict(zip(projects, await asyncio.gather(*map(read, projects)), strict=True))
    finally:
        await index.close()
