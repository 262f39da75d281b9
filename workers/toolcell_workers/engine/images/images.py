"""Finds a toolset's image, or has it made once however many calls wait for it."""

import fcntl
import hashlib
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from docker import DockerClient
from docker.models.images import Image

from toolcell_proto.errors import LoadError, ToolcellError, UnavailableError
from toolcell_proto.spans import SpanName
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.connection import (
    DEBIAN_BASE,
    ENGINE_ERRORS,
    OFFICIAL_BASE,
    OFFICIAL_CODE_BASE,
    engine_errors,
    find_image,
)
from toolcell_workers.engine.images import layers
from toolcell_workers.engine.images.base import MakeOnce, choose_base, fetch_base, find_native_image
from toolcell_workers.engine.images.cache import ImageCache
from toolcell_workers.engine.images.interpreter import (
    Interpreter,
    check_python,
    find_interpreter,
    find_npm_registry,
)
from toolcell_workers.engine.images.npm import (
    DEBIAN_NODE_BASE,
    NODE_REMEDY,
    OFFICIAL_NODE,
    check_npm_packages,
)
from toolcell_workers.engine.images.output import BUILDS_FOLDER, BuildError, Output, Recipe, RunBuild
from toolcell_workers.engine.images.restrictions import Restrictions
from toolcell_workers.engine.images.wheels import RUNNER_DEPENDENCY, check_dependencies

if TYPE_CHECKING:
    from toolcell_workers.attempt import Attempt

_STOP_CHECK_SECONDS = 0.1
_SCRATCH_SECONDS = 6 * 3600  # Far longer than any build may take.
# "make" is a program only where no word follows it.
_COMPILING = re.compile(r"(?i)\b(g?cc|[gc]\+\+|clang|cmake|make(?! \w)|gyp|compiler|linker)(?!\w)")
_NO_COMPILER = (
    "The base image {} has no C compiler. If the package needs one, choose a base that has it, such as "
    f"{OFFICIAL_CODE_BASE} or one from `toolcell build-base --package build-essential {{}}`."
)
_BASE_OPTIONS: dict[Recipe, str] = {
    "wheel": "--package python3-dev",
    "npm": f"--package npm --tag {DEBIAN_NODE_BASE}",
}


class _Base(NamedTuple):
    name: str
    id: str


class _Contents(NamedTuple):
    """What an image has beyond its base and the runner."""

    dependencies: tuple[str, ...] = ()
    restrictions: Restrictions = Restrictions()
    npm_packages: tuple[str, ...] | None = None
    requires_python: str | None = None


_FOR_BUILDS: dict[Recipe, _Contents] = {"wheel": _Contents(("pip",)), "npm": _Contents(npm_packages=())}


class _Layer(NamedTuple):
    key: str
    """A digest of all that went into it, and into the layers below."""
    image: Image


class Images:
    def __init__(self, docker: DockerClient, settings: Settings, run_build: RunBuild | None = None) -> None:
        """Without `run_build`, only wheels can be installed."""
        self._docker = docker
        self._settings = settings
        self._run_build = run_build
        self._cache = ImageCache(docker)
        self._find_interpreter = cache(partial(find_interpreter, docker))
        self._recipes = {name: layers.read_dockerfile(name) for name in ("packages", "node", "npm")}
        self._runner = layers.read_runner()
        self._runner_digest = _digest(*self._runner, *self._runner.values())
        self._in_progress: WeakValueDictionary[str, Future[None]] = WeakValueDictionary()
        self._lock = threading.Lock()

    @engine_errors("The sandbox's image could not be prepared")
    def ensure(self, toolset: ToolsetSource, attempt: "Attempt") -> str:
        """The name of the toolset's image. It is good for days, but ask again for each container."""
        return self._provide(toolset, partial(self._make, attempt=attempt))

    def find(self, toolset: ToolsetSource) -> str | None:
        """As `ensure`, but None if anything has to be pulled or built, or is wrong. `ensure` says what."""

        def refuse(name: str, *_: object) -> NoReturn:
            raise UnavailableError(f"The engine lacks {name}.")

        with suppress(ToolcellError, *ENGINE_ERRORS):
            return self._provide(toolset, refuse)
        return None

    @engine_errors("Old images could not be removed")
    def reclaim(self) -> None:
        """Remove images that no worker on this engine has used for a week, and what killed builds left."""
        self._cache.reclaim()
        for path in self._settings.folder(BUILDS_FOLDER).iterdir():
            with suppress(FileNotFoundError):  # Its build has just ended, or another worker came first.
                if path.stat().st_mtime < time.time() - _SCRATCH_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _provide(self, toolset: ToolsetSource, make: MakeOnce) -> str:
        dependencies = check_dependencies(toolset.dependencies)
        npm_packages = None if toolset.npm_packages is None else check_npm_packages(toolset.npm_packages)
        contents = _Contents(dependencies, Restrictions.of(toolset), npm_packages, toolset.requires_python)
        name = choose_base(self._docker, self._settings, toolset)
        if npm_packages is not None and name == DEBIAN_BASE and find_image(self._docker, DEBIAN_NODE_BASE):
            name = DEBIAN_NODE_BASE
        return self._assemble(self._fetch(name, make), contents, make)

    def _fetch(self, name: str, make: MakeOnce) -> _Base:
        return _Base(name, fetch_base(self._docker, name, make))

    def _inspect(self, base: _Base) -> Interpreter:
        return self._find_interpreter(base.id, base.name)

    def _assemble(self, base: _Base, contents: _Contents, make: MakeOnce) -> str:
        dependencies, restrictions, npm_packages, requires_python = contents
        docker, scratch = self._docker, self._settings.folder(BUILDS_FOLDER)
        run = partial(self._build_in_sandbox, base)

        def add(key: str, reason: str, build: Callable[[str], None]) -> _Layer:
            tag = self._cache.todays_tag(f"toolcell-packages:{key}")
            return _Layer(
                key, self._cache.take(tag) or make(tag, partial(build, tag), f"{reason} to be built")
            )

        def install(tag: str) -> None:
            # A build's own image cannot wait for a build.
            may_build = self._run_build and dependencies not in ((), _FOR_BUILDS["wheel"].dependencies)
            layers.build_packages(
                docker,
                tag,
                base.id,
                dependencies,
                self._inspect(base),
                scratch,
                restrictions,
                run if may_build else None,
            )

        key = _digest(
            base.id, _digest(self._recipes["packages"], RUNNER_DEPENDENCY), *dependencies, *restrictions.key
        )
        if requires_python and not self._cache.take(self._cache.todays_tag(f"toolcell-packages:{key}")):
            check_python(self._inspect(base).version, requires_python)  # Before a build that would be wasted.
        top = add(key, f"an image with {', '.join(dependencies) or 'pydantic'}", install)
        check_python(top.image.labels[layers.PYTHON_LABEL], requires_python)

        if npm_packages is not None and not self._inspect(base).has_node:
            node_id = self._fetch_node(base, make)
            copy = partial(layers.build_node, docker, base_id=str(top.image.id), node_id=node_id)
            top = add(_digest(top.key, self._recipes["node"], node_id), "an image with Node", copy)
        if npm_packages:
            place = partial(
                layers.build_npm,
                docker,
                base_id=str(top.image.id),
                packages=npm_packages,
                run=run,
                scratch=scratch,
            )
            key = _digest(top.key, self._recipes["npm"], *npm_packages)
            top = add(key, f"an image with {', '.join(npm_packages)}", place)

        tag = self._cache.todays_tag(f"toolcell-sandbox:{_digest(top.key, self._runner_digest)}")
        if self._cache.take(tag) is None:
            build = partial(layers.build_runner, docker, tag, str(top.image.id), self._runner)
            make(tag, build, "the sandbox's image to be built")
        return tag

    def _fetch_node(self, base: _Base, make: MakeOnce) -> str:
        if self._inspect(base).platform.endswith("musl"):  # The official Node is built for glibc.
            raise LoadError(NODE_REMEDY)
        try:
            return self._fetch(OFFICIAL_NODE, make).id
        except (LoadError, UnavailableError) as error:
            raise type(error)(f"{NODE_REMEDY}\n{error}") from None

    @contextmanager
    def _build_in_sandbox(
        self, base: _Base, recipe: Recipe, packages: Sequence[str], seconds: float
    ) -> Iterator[Output]:
        """The sandbox's image holds no toolset's package, and its output goes into one image alone."""

        def run(base: _Base) -> Output:
            assert self._run_build
            image = self._assemble(base, _FOR_BUILDS[recipe], self._make_now)
            registry = find_npm_registry(self._docker, image) if recipe == "npm" else None
            return outputs.enter_context(
                self._run_build(image, recipe, packages, deadline - time.monotonic(), registry)
            )

        deadline = time.monotonic() + seconds
        with ExitStack() as outputs:
            try:
                output = run(base)
            except BuildError as failure:
                if self._inspect(base).has_compiler or not _COMPILING.search(str(failure)):
                    raise
                if (fuller := self._find_base_with_compiler(base)) is None:
                    remedy = _NO_COMPILER.format(base.name, _BASE_OPTIONS[recipe])
                    raise BuildError(f"{failure}\n{remedy}") from None
                output = run(fuller)
            yield output

    def _find_base_with_compiler(self, base: _Base) -> _Base | None:
        """The slim official image has a large twin, which is pulled only once a build has failed."""
        if base.name == OFFICIAL_BASE:
            with suppress(LoadError, UnavailableError):
                fuller = self._fetch(OFFICIAL_CODE_BASE, self._make_now)
                # The two may have been pulled months apart, and be of different releases of Debian.
                if self._inspect(fuller).platform == self._inspect(base).platform:
                    return fuller
        return None

    def _make(self, tag: str, make: Callable[[], None], reason: str, attempt: "Attempt") -> Image:
        """Wait for `make`, which has a thread of its own so that any one waiter can give up."""
        with self._lock:
            if (made := self._in_progress.get(tag)) is None or made.done():
                made = self._in_progress[tag] = Future()
                threading.Thread(target=self._make_once, args=(tag, make, made), daemon=True).start()
        with attempt.waiting_for(reason), attempt.span(SpanName.IMAGE_BUILD, {"container.image.name": tag}):
            while not wait([made], _STOP_CHECK_SECONDS).done:
                if attempt.stopped:
                    raise UnavailableError(f"The call was stopped while waiting for {reason}.")
            made.result()
        return self._docker.images.get(tag)

    def _make_once(self, tag: str, make: Callable[[], None], made: Future[None]) -> None:
        try:
            self._make_now(tag, make)
            made.set_result(None)
        except Exception as error:
            made.set_exception(error)

    def _make_now(self, tag: str, make: Callable[[], None], _reason: str = "") -> Image:
        with (self._settings.folder(BUILDS_FOLDER) / f"{_digest(tag)}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker on this machine may be making it.
            if find_native_image(self._docker, tag) is None:
                make()
        return self._docker.images.get(tag)


def _digest(*parts: str | bytes) -> str:
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:24]
