"""Builds what the cluster would otherwise pull: `python -m tests.kubernetes.images FOLDER`.

images.tar is for the node. preload/ is for the workers' engines, which reach no registry or index.
"""

import io
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

from tests.integration.stack.test_compose import libraries_image
from tests.support.components import PROJECT
from tests.support.images import base_image, image_of_programs, redis_image
from toolcell import code_tools
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.connection import connect_docker, find_image
from toolcell_workers.engine.images import Images

_ENGINE = ["containerd", "containerd-shim-runc-v2", "docker", "docker-init", "dockerd", "mount", "runc"]
# Jaeger 1 has no OTLP. It takes Zipkin's format, on the port that the chart opens.
_JAEGER = 'ENTRYPOINT ["jaeger-all-in-one", "--collector.zipkin.host-port=:4318"]'
_PAUSE = 'ENTRYPOINT ["sleep", "infinity"]'


def compiled_libraries(engine, folder):
    """Or each pod would spend seconds on compiling them."""
    folder.mkdir()
    libraries = libraries_image(engine, folder)
    if not find_image(engine, tag := f"{libraries}-compiled"):
        recipe = (
            f"FROM {libraries}\nENV PYTHONPYCACHEPREFIX=\nRUN python3 -m compileall -qq /opt/site || true"
        )
        engine.images.build(fileobj=io.BytesIO(recipe.encode()), tag=tag, network_mode="none", forcerm=True)
    return tag


def save_node_images(engine, folder):
    service, _ = engine.images.build(
        path=str(PROJECT),
        buildargs={"BASE": compiled_libraries(engine, folder / "libraries")},
        network_mode="none",
        forcerm=True,
    )
    sources = {
        "toolcell": service.id,
        "redis": redis_image(engine),
        "engine": image_of_programs(engine, "toolcell-test-engine", _ENGINE, "RUN ldconfig"),
        "jaeger": image_of_programs(engine, "toolcell-test-jaeger:4318", ["jaeger-all-in-one"], _JAEGER),
        "pause": image_of_programs(engine, "toolcell-test-pause", [], _PAUSE),
    }
    tags = [f"toolcell.test/{name}:1" for name in sources]
    for tag, source in zip(tags, sources.values(), strict=True):
        engine.images.get(source).tag(tag)
    try:
        subprocess.run(["docker", "save", "--output", folder / "images.tar", *tags], check=True)
    finally:
        for tag in tags:
            engine.images.remove(tag)


def save_sandbox_images(engine, folder):
    base = base_image(engine)
    images = Images(engine, Settings(home=folder / "home", base_image=base))
    toolsets = ToolsetSource(name="", bundle=""), code_tools().as_session().pack()[0]
    sandboxes = [images.ensure(each, Attempt(Mock(stopped=Mock(is_set=bool)))) for each in toolsets]
    below = [step["Id"] for name in sandboxes for step in engine.api.history(name)]
    packages = [image for image in engine.images.list("toolcell-packages") if image.id in below]
    archive = folder / "preload/sandboxes.tar"
    archive.parent.mkdir(mode=0o755)
    names = [base, *sandboxes, *(tag for image in packages for tag in image.tags)]
    subprocess.run(["docker", "save", "--output", archive, *names], check=True)
    archive.chmod(0o644)
    (folder / "base-image").write_text(base)


if __name__ == "__main__":
    os.umask(0o022)
    save_node_images(connect_docker(), Path(sys.argv[1]))
    save_sandbox_images(connect_docker(), Path(sys.argv[1]))
