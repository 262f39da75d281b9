"""The image that a sandbox's image starts from: which one it is, and how the engine gets it."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

from docker import DockerClient
from docker.errors import APIError, NotFound
from docker.models.images import Image

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.connection import OFFICIAL_BASE, OFFICIAL_CODE_BASE, base_image_name, find_image
from toolcell_workers.engine.images.layers import find_failure

MakeOnce = Callable[[str, Callable[[], None], str], Image]
"""Takes an image's name, what makes it, and what its callers are told that they wait for."""


def choose_base(docker: DockerClient, settings: Settings, toolset: ToolsetSource) -> str:
    requested, allowed = toolset.image, settings.images
    if requested and any(fnmatchcase(requested, pattern) for pattern in allowed):
        return requested
    default = base_image_name(docker, settings.base_image, for_code=toolset.needs_git)
    if requested and requested not in (default, base_image_name(docker, settings.base_image)):
        raise LoadError(
            f"The image {requested!r} is not among those that the operator allows "
            f"({', '.join(allowed) or 'none'}). Add it to TOOLCELL_IMAGES on the workers."
        )
    return requested or default


def fetch_base(docker: DockerClient, name: str, make_once: MakeOnce) -> str:
    """The image's id. It is pulled only if the engine lacks it."""
    base = find_image(docker, name) or make_once(name, partial(_pull, docker, name), f"{name} to be pulled")
    if volumes := base.attrs["Config"].get("Volumes"):
        raise LoadError(
            f"The image {name} declares a volume at {', '.join(volumes)}, which would carry files "
            "from one call to the next. Use an image without VOLUME."
        )
    return str(base.id)


def _pull(docker: DockerClient, name: str) -> None:
    try:
        failure = find_failure(docker.api.pull(name, stream=True, decode=True))
        fault: type[Exception] = UnavailableError
    except APIError as error:
        failure = error.explanation
        fault = LoadError if isinstance(error, NotFound) else UnavailableError
    if failure:
        remedy = (
            "Where no registry can be reached, `toolcell build-base` makes one from Debian's packages."
            if name in (OFFICIAL_BASE, OFFICIAL_CODE_BASE)
            else "Check the name, or build or load the image on the workers' engine."
        )
        raise fault(f"The base image {name} could not be pulled ({failure}). {remedy}")
