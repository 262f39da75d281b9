"""Which links are kept. With one to /proc/self/environ, a tool could trick the next into leaking secrets."""

import os
from collections.abc import Mapping
from contextlib import suppress
from posixpath import dirname, join, normpath

from toolcell_proto.wire.layout import WORKSPACE, is_in_image

_MAX_LINKS = 40  # Linux follows no more, but `realpath` does, so a longer chain is not harmless.
_LOOP = WORKSPACE  # A loop leads nowhere, so it is as safe as a place inside.


def find_unsafe_links(targets: Mapping[bytes, bytes]) -> list[bytes]:
    """Follows each of a workspace's links to its end, which the worker cannot: the image has links too.

    Only `targets` and the read-only image are consulted, so a running tool cannot sway the verdict.
    """
    links = {join(WORKSPACE, os.fsdecode(path)): os.fsdecode(target) for path, target in targets.items()}
    return [path for path, place in zip(targets, links, strict=True) if not _is_safe(place, links)]


def _is_safe(place: str, links: Mapping[str, str]) -> bool:
    end = _follow(place, links)
    # The worker stores the target normalised, which changes where `other_link/..` leads.
    if end is None or end != _follow(normpath(join(dirname(place), links[place])), links):
        return False
    return _is_in_workspace(end) or (is_in_image(end) and os.access(end, os.F_OK))


def _follow(path: str, links: Mapping[str, str]) -> str | None:
    """Where the path leads, or None if the way is too long, or leaves the workspace and the image."""
    reached, names, followed = "/", path.split("/")[::-1], 0
    following: dict[str, int] = {}  # Links that are not yet resolved, each with the count of names after it.
    while names:
        reached = normpath(join(reached, names.pop()))
        target = links.get(reached)
        if is_in_image(reached):
            with suppress(OSError):
                target = os.readlink(reached)  # noqa: PTH115
        elif reached != "/" and not _is_in_workspace(reached):
            return None
        if target:
            following = {link: after for link, after in following.items() if after <= len(names)}
            if reached in following:
                return _LOOP
            if (followed := followed + 1) > _MAX_LINKS:
                return None
            following[reached] = len(names)
            reached = "/" if target.startswith("/") else dirname(reached)
            names += target.split("/")[::-1]
    return reached


def _is_in_workspace(path: str) -> bool:
    return f"{path}/".startswith(f"{WORKSPACE}/")
