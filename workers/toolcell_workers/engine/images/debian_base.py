"""The base image that `toolcell build-base` makes."""

import tempfile
from collections.abc import Sequence

from toolcell_workers.engine.connection import PROGRAMS_LABEL, connect_docker, engine_errors
from toolcell_workers.engine.debian_root import write_root


def build_debian_base(tag: str, extra_packages: Sequence[str] = (), mirror: str | None = None) -> None:
    docker = connect_docker()
    with tempfile.TemporaryFile() as archive:
        write_root(archive, extra_packages, mirror)
        archive.seek(0)
        with engine_errors("Docker could not import the base image"):
            docker.api.import_image_from_data(archive, repository=tag, changes=[f"LABEL {PROGRAMS_LABEL}=1"])
            docker.images.get(tag)
