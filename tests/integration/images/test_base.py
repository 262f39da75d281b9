"""Base images that are for another architecture, and pulls when Docker's logins cannot be read."""

import shutil
from contextlib import suppress

import pytest
from docker.errors import NotFound

from tests.integration.images.test_images import ensure, new_images
from tests.support.registry import Registry
from toolcell.stack.joining import join_stack
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.engine.checks import describe_engine
from toolcell_workers.engine.connection import connect_docker, find_image
from toolcell_workers.engine.images import base

# The registry's image is empty, so this error shows that it was pulled and accepted.
WAS_TRIED = "it needs `python3`"

pytestmark = pytest.mark.filterwarnings("ignore:docker-credential-absent")


@pytest.fixture
def registry(engine):
    with Registry(engine.version()["Arch"], "s390x") as registry:
        yield registry
    with suppress(NotFound):
        engine.images.remove(registry.name, force=True)


@pytest.fixture
def foreign(engine, registry):
    """The registry's name, for an image that the engine holds for another architecture."""
    image = engine.images.pull(registry.name, platform="linux/s390x")
    registry.requests.clear()
    yield registry.name
    with suppress(NotFound):
        engine.images.remove(image.id, force=True)


@pytest.fixture
def no_helper(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine_address(engine))
    (tmp_path / "config.json").write_text('{"credsStore": "absent"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


def engine_address(engine):
    path = getattr(engine.api.get_adapter(engine.api.base_url), "socket_path", None)
    return f"unix://{path}" if path else engine.api.base_url


def test_a_base_for_another_architecture_is_named_and_not_replaced(engine, registry, foreign):
    mismatch = rf"holds {foreign} only for s390x, and runs on linux/.*--platform linux/"
    with pytest.raises(LoadError, match=mismatch):
        ensure(new_images(engine, base_image=foreign))
    with pytest.raises(LoadError, match=mismatch):
        describe_engine(Settings(base_image=foreign))
    assert not registry.requests


def test_an_official_base_for_another_architecture_is_pulled_again(engine, foreign, monkeypatch):
    monkeypatch.setattr(base, "OFFICIAL_BASE", foreign)
    assert "will pull" in describe_engine(Settings(base_image=foreign))
    with pytest.raises(LoadError, match=WAS_TRIED):
        ensure(new_images(engine, base_image=foreign))
    assert find_image(engine, foreign).attrs["Architecture"] == engine.version()["Arch"]


def test_a_public_base_is_pulled_though_the_credential_helper_is_missing(registry, no_helper):
    with pytest.raises(LoadError, match=WAS_TRIED):
        ensure(new_images(connect_docker(), base_image=registry.name))


def test_a_pull_that_fails_without_a_login_names_the_helper(registry, no_helper):
    registry.contents.clear()
    with pytest.raises((LoadError, UnavailableError), match="No login was sent: docker-credential-absent"):
        ensure(new_images(connect_docker(), base_image=registry.name))


def test_the_image_of_redis_is_pulled_though_the_credential_helper_is_missing(
    engine, registry, no_helper, tmp_path, monkeypatch
):
    (tmp_path / "docker").symlink_to(shutil.which("docker"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOOLCELL_REDIS_IMAGE", registry.name)
    with pytest.raises(UnavailableError, match="executable file not found"):  # The image is empty.
        join_stack(load_settings())
    assert find_image(engine, registry.name)
