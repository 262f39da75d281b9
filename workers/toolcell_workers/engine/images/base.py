"""The image that a sandbox's image starts from: which one it is, and how the engine gets it."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache, partial

from docker import DockerClient
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound
from docker.models.images import Image

from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.connection import OFFICIAL_BASE, OFFICIAL_CODE_BASE, base_image_name, find_image
from toolcell_workers.engine.images.layers import find_failure
from toolcell_workers.engine.images.npm import OFFICIAL_NODE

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
    if (base := find_base(docker, name)) is None:
        base = make_once(name, partial(pull, docker, name), f"{name} to be pulled")
        if not _is_native(docker, base):
            raise _wrong_architecture(docker, base, name)
    if volumes := base.attrs["Config"].get("Volumes"):
        raise LoadError(
            f"The image {name} declares a volume at {', '.join(volumes)}, which would carry files "
            "from one call to the next. Use an image without VOLUME."
        )
    return str(base.id)


def find_base(docker: DockerClient, name: str) -> Image | None:
    """None if it has to be pulled."""
    image = find_image(docker, name)
    if image is None or _is_native(docker, image):
        return image
    # Any other may have been built here, and a pull would put a stranger's image of that name in its place.
    if name in (OFFICIAL_BASE, OFFICIAL_CODE_BASE, OFFICIAL_NODE):
        return None
    raise _wrong_architecture(docker, image, name)


def find_native_image(docker: DockerClient, name: str) -> Image | None:
    """The image, if the engine holds it for its own architecture."""
    image = find_image(docker, name)
    return image if image and _is_native(docker, image) else None


def pull(docker: DockerClient, name: str) -> None:
    request = partial(docker.api.pull, name, stream=True, decode=True, platform=_platform(docker))
    no_login = ""
    try:
        try:
            reports = request()
        except DockerException as error:
            if not isinstance(error.__cause__, StoreError):
                raise
            # Docker's configuration names a credential helper that is missing or locked.
            no_login = f" No login was sent: {str(error.__cause__).rstrip('.')}."
            reports = request(auth_config={})
        failure = find_failure(reports)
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
        raise fault(f"The base image {name} could not be pulled ({failure}).{no_login} {remedy}")


@lru_cache(maxsize=4)
def _platform(docker: DockerClient) -> str:
    return f"linux/{docker.version()['Arch']}"


def _is_native(docker: DockerClient, image: Image) -> bool:
    return f"linux/{image.attrs.get('Architecture')}" == _platform(docker)


def _wrong_architecture(docker: DockerClient, image: Image, name: str) -> LoadError:
    held, platform = image.attrs.get("Architecture") or "another architecture", _platform(docker)
    return LoadError(
        f"The engine holds {name} only for {held}, and runs on {platform}. "
        f"Build or pull the image again with `--platform {platform}`."
    )
