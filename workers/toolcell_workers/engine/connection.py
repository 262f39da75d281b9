"""Docker's engine: how it is reached, and the base images that it may hold."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Any

import docker
from docker.context import ContextAPI
from docker.errors import DockerException, NotFound, create_api_error_from_http_exception
from docker.models.images import Image
from requests import HTTPError, Response

from toolcell_proto.errors import UnavailableError

ENGINE_ERRORS = (DockerException, OSError)
"""All that a request to the engine can raise: the errors of `requests` are OSErrors."""

OFFICIAL_BASE = "python:3.13-slim"
OFFICIAL_CODE_BASE = "python:3.13"
"""For the code tools, since the slim image has no git, curl, ps or patch."""
DEBIAN_BASE = "toolcell-base:debian"
"""What `toolcell build-base` makes. Where it exists, it is the default."""
PROGRAMS_LABEL = "toolcell.programs"
"""Marks a Debian base that has git, curl, pip and the like. Earlier releases built it without them."""

_MAX_IDLE_CONNECTIONS = 64


def connect_docker() -> docker.DockerClient:
    """Reach the engine that the `docker` command would: by DOCKER_HOST, or else the current context."""
    address = "the address of the current Docker context"
    try:
        address = os.environ.get("DOCKER_HOST") or ContextAPI.kwargs_from_context().get("base_url", address)
        if address.startswith("ssh://"):
            raise UnavailableError(
                f"Docker is at {address}, and toolcell cannot attach to sandboxes over ssh. Run the worker "
                "on that machine, or forward its socket with "
                f"`ssh -NL $HOME/docker.sock:/var/run/docker.sock {address}` "
                "and set DOCKER_HOST=unix://$HOME/docker.sock."
            )
        return docker.from_env(max_pool_size=_MAX_IDLE_CONNECTIONS)  # Asks for the engine's version.
    except ENGINE_ERRORS as error:
        raise UnavailableError(_explain(error, address)) from error


@contextmanager
def engine_errors(what_failed: str) -> Iterator[None]:
    """Raise UnavailableError in place of Docker's own errors, which must not leave this package."""
    try:
        yield
    except ENGINE_ERRORS as error:
        raise UnavailableError(f"{what_failed}: {getattr(error, 'explanation', None) or error}") from error


def post(api: docker.APIClient, path: str, **options: Any) -> Response:
    """A request with a streamed response, for what the client's own methods cannot do."""
    response = api.post(f"{api.base_url}/v{api.api_version}{path}", stream=True, **options)
    try:
        response.raise_for_status()
    except HTTPError as error:
        create_api_error_from_http_exception(error)
    return response


def engine_answers() -> bool:
    try:
        connect_docker().close()
    except UnavailableError:
        return False
    return True


def find_image(engine: docker.DockerClient, name: str) -> Image | None:
    """The image, if the engine holds it. No registry is asked."""
    try:
        return engine.images.get(name)
    except NotFound:
        return None


def base_image_name(engine: docker.DockerClient, configured: str | None, *, for_code: bool = False) -> str:
    official = OFFICIAL_CODE_BASE if for_code else OFFICIAL_BASE
    return configured or (DEBIAN_BASE if find_image(engine, DEBIAN_BASE) else official)


def has_outdated_base(configured: str | None) -> bool:
    with closing(connect_docker()) as engine, engine_errors("Docker does not answer"):
        base = find_image(engine, DEBIAN_BASE) if configured in (None, DEBIAN_BASE) else None
        return base is not None and PROGRAMS_LABEL not in base.labels


def _explain(error: Exception, address: str) -> str:
    if "PermissionError" in str(error):
        return f"Docker refuses this user at {address}. Join the `docker` group, then log in again."
    return (
        f"Docker does not answer at {address}, and toolcell needs it to run tools. "
        "Install or start Docker, or set DOCKER_HOST to a running engine."
    )


def read_clock(api: docker.APIClient) -> float:
    """The engine's time, which in a virtual machine or on another host may be far from ours."""
    return datetime.fromisoformat(api.info()["SystemTime"]).timestamp()


def events_so_far(api: docker.APIClient, container: str, *kinds: str) -> list[dict[str, Any]]:
    # The answer does not end until the engine's own clock has reached this time, which may have a fraction.
    now: Any = f"{read_clock(api):.6f}"
    return list(api.events(1, now, {"container": container, "event": list(kinds)}, decode=True))
