"""Serves the operator's npm registries to a build, on the same terms as the Python index."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin

from pydantic_core import from_json, to_json

from toolcell_proto.wire.allowlist import PACKAGE_INDEX
from toolcell_workers.network.npmrc import find_registry
from toolcell_workers.network.packages import Failure, PackageProxy

_WORD = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,213}"
_PACKAGE = rf"(?:@{_WORD}/)?{_WORD}"
_ABBREVIATED = "application/vnd.npm.install-v1+json, application/json;q=0.8"
# What npm needs to choose and place a version. Other fields may hold a URL of the registry's.
_FIELDS = {
    *("name", "version", "bin", "directories", "engines", "os", "cpu", "libc", "deprecated"),
    *("dependencies", "optionalDependencies", "peerDependencies", "peerDependenciesMeta"),
    *("bundleDependencies", "bundledDependencies", "scripts", "hasInstallScript", "_hasShrinkwrap"),
}


class NpmProxy(PackageProxy):
    _paths = re.compile(
        rf"/(?P<page>{_PACKAGE})|/(?P<project>{_PACKAGE})/-/(?P<file>[A-Za-z0-9._+-]{{1,500}})"
    )
    _configuration = "npm's configuration"

    def __init__(self, note: Callable[[str], None], default_registry: str) -> None:
        super().__init__(note)
        self._default_registry = default_registry

    async def _fetch_page(self, project: str, content_type: str) -> bytes:
        try:
            registry = find_registry(project, self._default_registry)
        except (OSError, ValueError):
            raise Failure(
                424, "The registry or login in npm's configuration on the worker is malformed"
            ) from None
        try:
            address = f"{registry.url}{project.replace('/', '%2f')}"
            page, _, url = await self._download_page(registry, project, address, _ABBREVIATED)
            page, tarballs = rewrite_packument(project, page, url)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(424, f"The npm registry's page for {project} cannot be read") from None
        except Failure as failure:
            if failure.status == HTTPStatus.NOT_FOUND:
                raise Failure(404, f"The npm registry has no package {project}") from None
            raise
        self._remember(project, registry, tarballs)
        return page

    def _normalise(self, project: str) -> str:
        return project


def rewrite_packument(package: str, page: bytes, url: str) -> tuple[bytes, dict[str, str]]:
    """A package's page with the gate's URLs, and by file name the registry's own."""
    document = from_json(page)
    versions: dict[str, Any] = {}
    tarballs = {}
    for version, manifest in document.get("versions", {}).items():
        if "tarball" in (dist := manifest.get("dist", {})):
            filename = f"{package.rpartition('/')[2]}-{version}.tgz"
            tarballs[filename] = urljoin(url, dist["tarball"])
            versions[version] = {key: value for key, value in manifest.items() if key in _FIELDS}
            versions[version]["dist"] = {key: dist[key] for key in ("integrity", "shasum") if key in dist}
            versions[version]["dist"]["tarball"] = f"http://{PACKAGE_INDEX.name}/{package}/-/{filename}"
    return to_json(
        {"name": package, "dist-tags": document.get("dist-tags", {}), "versions": versions}
    ), tarballs
