"""A worker's connections to Docker.

An embedded worker opens them first, so that a container starts while it imports Redis's client and Celery.
So nothing in this package may import those libraries.
"""

from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.local_roles import new_role_id
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.connection import connect_docker
from toolcell_workers.engine.containers import Containers
from toolcell_workers.engine.images import Images
from toolcell_workers.engine.images.output import RunBuild
from toolcell_workers.engine.standby import Standby


class Engine:
    def __init__(self, settings: Settings, worker_id: str | None = None) -> None:
        self.worker_id = worker_id or new_role_id("worker")
        self.containers = Containers(settings, self.worker_id)
        self.standby = Standby(self.containers)
        self._settings = settings
        self._images_client = connect_docker()  # Its own, since images need a longer timeout.

    def images(self, run_build: RunBuild | None = None) -> Images:
        return Images(self._images_client, self._settings, run_build)

    def expect(self, toolset: ToolsetSource) -> None:
        """Start a container for a toolset that is about to be loaded, if its image has been built."""
        if image := self.images().find(toolset):
            self.standby.prepare(image)

    def close(self) -> None:
        self.containers.close()
