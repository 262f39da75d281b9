"""Finds a toolset's image, or has it made once however many calls wait for it."""

import fcntl
import hashlib
import io
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from typing import Self
from weakref import WeakValueDictionary

from docker import DockerClient
from docker.models.images import Image

from toolcell_proto.errors import UnavailableError
from toolcell_proto.spans import SpanName
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.connection import connect_docker, engine_errors, find_image
from toolcell_workers.engine.images import layers
from toolcell_workers.engine.images.base import choose_base, fetch_base
from toolcell_workers.engine.images.cache import ImageCache
from toolcell_workers.engine.images.interpreter import check_python, find_interpreter
from toolcell_workers.engine.images.restrictions import Restrictions
from toolcell_workers.engine.images.wheels import RUNNER_DEPENDENCY, check_dependencies

_STOP_CHECK_SECONDS = 0.1
_SCRATCH = "builds"
_SCRATCH_SECONDS = 6 * 3600  # Far longer than any build may take.


class Images:
    def __init__(self, docker: DockerClient, settings: Settings) -> None:
        self._docker = docker
        self._settings = settings
        self._cache = ImageCache(docker)
        self._find_interpreter = cache(partial(find_interpreter, docker))
        self._packages_recipe = _digest(layers.read_dockerfile("packages"), RUNNER_DEPENDENCY)
        # Read now, so that sandboxes speak this worker's protocol even after an upgrade on disk.
        self._runner = layers.runner_context()
        self._runner_digest = _digest(self._runner)
        self._in_progress: WeakValueDictionary[str, Future[None]] = WeakValueDictionary()
        self._lock = threading.Lock()

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        return cls(connect_docker(), settings)

    @engine_errors("The sandbox's image could not be prepared")
    def ensure(self, toolset: ToolsetSource, attempt: Attempt) -> str:
        """The name of the toolset's image. It is good for days, but ask again for each container."""
        dependencies = check_dependencies(toolset.dependencies)
        restrictions = Restrictions.of(toolset)
        base_name = choose_base(self._docker, self._settings, toolset)
        base_id = fetch_base(self._docker, base_name, partial(self._make, attempt=attempt))
        key = _digest(base_id, self._packages_recipe, *dependencies, *restrictions.key)

        tag = self._cache.todays_tag(f"toolcell-packages:{key}")
        if (packages := self._cache.take(tag)) is None:
            reason = f"an image with {', '.join(dependencies) or 'pydantic'} to be built"
            with attempt.waiting_for(reason):
                interpreter = self._find_interpreter(base_id, base_name)
            check_python(interpreter.version, toolset.requires_python)
            scratch = self._settings.folder(_SCRATCH)
            build = partial(
                layers.build_packages,
                self._docker,
                tag,
                base_id,
                dependencies,
                interpreter,
                scratch,
                restrictions,
            )
            packages = self._make(tag, build, reason, attempt)
        check_python(packages.labels[layers.PYTHON_LABEL], toolset.requires_python)

        tag = self._cache.todays_tag(f"toolcell-sandbox:{_digest(key, self._runner_digest)}")
        if self._cache.take(tag) is None:
            build = partial(layers.build, self._docker, tag, str(packages.id), io.BytesIO(self._runner))
            self._make(tag, build, "the sandbox's image to be built", attempt)
        return tag

    @engine_errors("Old images could not be removed")
    def reclaim(self) -> None:
        """Remove images that no worker on this engine has used for a week, and what killed builds left."""
        self._cache.reclaim()
        for path in self._settings.folder(_SCRATCH).iterdir():
            with suppress(FileNotFoundError):  # Its build has just ended, or another worker came first.
                if path.stat().st_mtime < time.time() - _SCRATCH_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _make(self, tag: str, make: Callable[[], None], reason: str, attempt: Attempt) -> Image:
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
            with (self._settings.folder(_SCRATCH) / f"{_digest(tag)}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker on this machine may be making it.
                if find_image(self._docker, tag) is None:
                    make()
            made.set_result(None)
        except Exception as error:
            made.set_exception(error)


def _digest(*parts: str | bytes) -> str:
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:24]
