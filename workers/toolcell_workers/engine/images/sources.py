"""Installs dependencies as pip would, building those that have no wheel.

uv chooses the versions on the worker, where it may use only wheels. For each release that it passes over
and that has a source distribution, it is offered an empty wheel. If it chooses that, a sandbox builds the
real one. So a sandbox builds one release that is really wanted, and can add nothing but a wheel of that.
If a build fails, that project's offers are withdrawn, and uv chooses again.
"""

import asyncio
import logging
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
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
from toolcell_workers.engine.images.wheels import Release, Resolution, run_uv, unpack_wheels

if TYPE_CHECKING:
    from toolcell_workers.network.listings import Link

logger = logging.getLogger(__name__)

MAX_BUILDS = 50
_OPTIONAL_BUILD_SECONDS = 120  # For a list that older wheels satisfy.
_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def install_packages(
    dependencies: Sequence[str],
    interpreter: Interpreter,
    target: Path,
    uv_options: Sequence[str],
    run: Build | None,
) -> None:
    if run is None or os.environ.get("UV_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        unpack_wheels(dependencies, interpreter, target, uv_options)
        return
    uv = partial(run_uv, dependencies, interpreter, target, uv_options)
    resolution = uv()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (built := Path(scratch, "built")).mkdir()
        # uv would count what is in the target as installed, so these runs are given another.
        resolve = partial(run_uv, dependencies, interpreter, Path(scratch, "site"), uv_options, dry_run=True)
        try:
            _build_wheels(resolution, resolve, interpreter, run, built)
        except (LoadError, UnavailableError) as error:
            if resolution.failure:
                raise
            logger.warning("Only wheels are installed, so some releases are older. %s", error)
            return
        if any(built.iterdir()):
            shutil.rmtree(target)
            resolution = uv([built])
    if resolution.failure:
        raise resolution.failure


def _build_wheels(
    resolution: Resolution,
    resolve: Callable[[Sequence[Path]], Resolution],
    interpreter: Interpreter,
    run: Build,
    built: Path,
) -> None:
    """Fill `built` until the dependencies can be installed. `resolution` is of the index's wheels alone."""
    seconds = MAX_BUILD_SECONDS if resolution.failure else _OPTIONAL_BUILD_SECONDS
    deadline = time.monotonic() + seconds
    (empty := built.with_name("empty")).mkdir()
    pages: dict[str, list[Link]] = {}
    offered: dict[Release, Path] = {}
    done: set[Release] = set()
    failures: dict[str, BuildError] = {}
    while True:
        sources = _with_sources(resolution.passed_over, interpreter, pages) - offered.keys()
        if new := {release for release in sources if release.name not in failures}:
            offered |= {release: _write_empty_wheel(release, empty) for release in new}
        elif release := next((each for each in resolution.chosen if each in offered.keys() - done), None):
            if len(done) >= MAX_BUILDS:
                raise LoadError(f"Over {MAX_BUILDS} of the dependencies have no wheel, which is the limit.")
            if time.monotonic() > deadline:
                raise LoadError(f"The builds took over {seconds} s, the limit, before that of {release}.")
            done.add(release)
            offered[release].unlink()
            try:
                _build_wheel(release, run, built, deadline - time.monotonic())
            except BuildError as failure:
                failures[release.name] = failure
                # Its older sources would most likely fail too, and each could take minutes.
                for other in (each for each in offered if each.name == release.name):
                    offered[other].unlink(missing_ok=True)
        else:
            break
        resolution = resolve([empty, built])
        if unfit := {each for each in done if each.name not in failures} & resolution.passed_over.keys():
            raise BuildError(f"The wheel that was built of {min(unfit)} does not fit the image's Python.")
    if resolution.failure:
        unsolved = LoadError(str(resolution.failure).replace(str(built.parent), ""))
        raise next(reversed(failures.values()), unsolved)
    for error in failures.values():
        logger.warning("An older release is installed in place of one that has no wheel. %s", error)


def _build_wheel(release: Release, run: Build, folder: Path, seconds: float) -> None:
    with run("wheel", [str(release)], seconds) as (entries, contents):
        if len(entries) != 1 or not _is_wheel_of(release, entries[0].path):
            raise BuildError(f"The build of {release} made something other than its one wheel.")
        with (folder / entries[0].path).open("wb") as wheel:
            shutil.copyfileobj(contents, wheel)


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
