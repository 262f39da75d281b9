"""compose.yaml and the Dockerfile, as they are, with no registry and no network in any build."""

import hashlib
import json
import os
import re
import secrets
import shutil
import subprocess
import tomllib
from unittest.mock import Mock

import httpx2
import pytest
from docker.errors import BuildError

from tests.integration.stack.sandboxes import sandboxes_of
from tests.support.components import PROJECT, free_port, missing
from tests.support.images import base_image, build_image, image_of_programs, redis_image
from tests.support.jaeger import Jaeger
from tests.support.stack import eventually
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.connection import find_image
from toolcell_workers.engine.images import Images
from toolcell_workers.engine.images.interpreter import find_interpreter
from toolcell_workers.engine.images.wheels import unpack_wheels

# The libraries are in the base already, so the Dockerfile's pip has only toolcell left to install.
LIBRARIES = """
FROM {base}
COPY site /opt/site
ENV PYTHONPATH=/opt/site PYTHONPYCACHEPREFIX=/data/bytecode \\
    PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_NO_BUILD_ISOLATION=0 PIP_BREAK_SYSTEM_PACKAGES=1
"""

# Jaeger 1, with as much of a `wget` as the health check uses.
JAEGER_1 = r"""
RUN printf '#!/usr/bin/env python3\nimport sys, urllib.request as r; r.urlopen(sys.argv[-1])' >/usr/bin/wget \
    && chmod +x /usr/bin/wget
ENTRYPOINT ["jaeger-all-in-one", "--collector.zipkin.host-port=:9411"]
"""

PROMPT = "Quiz-my-jackdaw"

TOOLS = '''
from toolcell import Permissions, ToolContext, tool

@tool(permissions=Permissions(filesystem=True, secrets=["WORD"]))
def measure(ctx: ToolContext) -> int:
    """Write down the length of a secret."""
    (ctx.workspace / "length.txt").write_text(str(len(ctx.secrets["WORD"])))
    return len(ctx.secrets["WORD"])
'''


def libraries_image(engine, folder):
    base, pins = engine.images.get(base_image(engine)).id, PROJECT / "constraints.txt"
    recipe = LIBRARIES.format(base=base)
    tag = f"toolcell-test-libraries:{hashlib.sha256(pins.read_bytes() + recipe.encode()).hexdigest()[:12]}"
    if find_image(engine, tag):
        return tag
    libraries = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    # The providers' SDKs are most of the files, and the scripted model needs none.
    libraries = [name.replace("[anthropic,google,openai]", "") for name in libraries]
    libraries += ["pip", "hatchling", "opentelemetry-exporter-zipkin-json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CONSTRAINT", shutil.copy(pins, folder))
        unpack_wheels(libraries, find_interpreter(engine, base, base), folder / "site")
    (folder / "Dockerfile").write_text(recipe)
    return build_image(engine, tag, folder)


@pytest.fixture
def service_image(engine, tmp_path_factory):
    base = libraries_image(engine, tmp_path_factory.mktemp("libraries"))
    tag = f"toolcell-test-service:{secrets.token_hex(6)}"
    engine.images.build(
        path=str(PROJECT), tag=tag, buildargs={"BASE": base}, network_mode="none", forcerm=True
    )
    yield tag
    engine.images.remove(tag)


@pytest.fixture
def variables(engine, service_image, tmp_path):
    settings = [f"TOOLCELL_BASE_IMAGE={base_image(engine)}", "OTEL_BSP_SCHEDULE_DELAY=100"]
    jaeger = Settings().jaeger_image
    if not find_image(engine, jaeger):
        jaeger = image_of_programs(engine, "toolcell-test-jaeger", ["jaeger-all-in-one"], JAEGER_1)
        settings += [
            "OTEL_TRACES_EXPORTER=zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT=http://jaeger:9411/api/v2/spans",
        ]
    variables = {
        "IMAGE": service_image,
        "REDIS_IMAGE": redis_image(engine),
        "JAEGER_IMAGE": jaeger,
        "REDIS_PASSWORD": secrets.token_hex(16),
        "API_TOKEN": secrets.token_hex(16),
        **{f"{service}_PORT": free_port() for service in ("API", "JAEGER", "REDIS")},
    }
    (tmp_path / ".env").write_text("".join(f"TOOLCELL_COMPOSE_{k}={v}\n" for k, v in variables.items()))
    (tmp_path / "toolcell.env").write_text("\n".join(settings))
    (tmp_path / "secrets.env").write_text("TOOLCELL_SECRET_WORD=seventeen-letters")
    return variables


@pytest.fixture
def compose(engine, tmp_path):
    program = ["docker", "compose"]
    if subprocess.run([*program, "version"], capture_output=True).returncode:
        program = [shutil.which("docker-compose") or missing("Docker Compose is not installed.")]
    options = [f"--file={PROJECT / 'compose.yaml'}", f"--project-directory={tmp_path}"]
    options.append(f"--project-name=toolcell-test-{secrets.token_hex(4)}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLCELL_")}

    def compose(*arguments):
        return subprocess.run([*program, *options, *arguments], env=env, capture_output=True, text=True)

    return compose


@pytest.fixture
def deployment(engine, compose, variables):
    # The workers may have no way out to fetch pydantic, so the image with it is put on their engine first.
    Images(engine, load_settings()).ensure(
        ToolsetSource(name="", bundle=""), Attempt(Mock(stopped=Mock(is_set=bool)))
    )
    try:
        up = compose("up", "--detach", "--scale=worker=2", "--no-build", "--pull=never")
        assert up.returncode == 0, up.stderr
        yield variables
    finally:
        print(compose("logs", "--tail=15", "api", "orchestrator", "worker").stdout)
        compose("down", "--volumes", "--timeout=10")


def test_compose_will_not_start_without_credentials(compose):
    refused = compose("config")
    assert refused.returncode != 0
    assert "Put one in .env" in refused.stderr


@pytest.mark.slow
def test_the_image_gets_the_packages_that_compose_is_given(engine, compose, tmp_path):
    names = ("REDIS_PASSWORD=a", "API_TOKEN=a", "PACKAGES='pip absent[extra]>=1'")
    (tmp_path / ".env").write_text("".join(f"TOOLCELL_COMPOSE_{name}\n" for name in names))
    build = json.loads(compose("config", "--format=json").stdout)["services"]["worker"]["build"]
    arguments = build["args"] | {"BASE": libraries_image(engine, tmp_path)}

    # The base's pip has no index, so it can only say what it lacks.
    with pytest.raises(BuildError) as failed:
        engine.images.build(path=str(PROJECT), buildargs=arguments, network_mode="none", forcerm=True)
    assert "No matching distribution found for absent" in str(list(failed.value.build_log))


def run_job(api):
    upload = api.post("/v1/toolsets", files={"file": ("tools.py", TOOLS)}, data={"allow": "secret:WORD"})
    assert upload.is_success, upload.text
    script = {"steps": [[{"tool": "measure"}], ["It has {{result}}."]]}
    body = {"prompt": PROMPT, "model": script, "toolsets": [upload.json()["id"]]}
    path = f"/v1/jobs/{api.post('/v1/jobs', json=body).json()['id']}"
    eventually(lambda: api.get(path).json()["result"], every=0.2)
    return api.get(path).json()


@pytest.mark.slow
def test_compose_runs_a_job_on_scaled_workers_and_jaeger_has_its_trace(engine, compose, deployment):
    def services(field):
        return [
            json.loads(line)[field] for line in compose("ps", "--all", "--format=json").stdout.splitlines()
        ]

    def both_workers():
        ids = re.findall(r"(worker-\w+) serves", compose("logs", "worker").stdout)
        return len(ids) == 2 and ids

    published = [port for ports in services("Publishers") for port in ports or () if port["PublishedPort"]]
    assert [port["URL"] for port in published] == ["127.0.0.1"] * 3
    workers = eventually(both_workers, seconds=120, every=0.5)
    eventually(lambda: "Serving on" in compose("logs", "api").stdout, every=0.5)

    with httpx2.Client(
        base_url=f"http://127.0.0.1:{deployment['API_PORT']}", timeout=90, trust_env=False
    ) as api:
        assert api.get("/v1/jobs").status_code == 401
        api.headers["Authorization"] = f"Bearer {deployment['API_TOKEN']}"
        job = run_job(api)
        assert job["result"]["text"] == "It has 17."
        assert api.get(f"/v1/jobs/{job['id']}/files/length.txt").text == "17"
        link = eventually(lambda: api.get(f"/v1/jobs/{job['id']}").json()["trace_url"])

    jaeger = Jaeger(f"http://127.0.0.1:{deployment['JAEGER_PORT']}", {})
    assert link.startswith(jaeger.url)
    trace = jaeger.trace(job["trace_id"], until=lambda trace: trace.roots and trace.named("attempt"))
    assert trace.root.named("execute_tool measure")[0].named("attempt")

    def grep_status():
        return compose("exec", "-T", "redis", "grep", "-rqF", PROMPT, "/data/appendonlydir").returncode

    assert grep_status() == 0
    httpx2.delete(api.base_url.join(f"/v1/jobs/{job['id']}"), headers=api.headers, trust_env=False)
    eventually(lambda: grep_status() == 1, every=0.5)  # Redis has rewritten its log.

    eventually(lambda: services("Health") == ["healthy"] * 6, every=0.5)
    assert not re.search("could lose|stay in Redis", compose("logs", "worker", "orchestrator").stdout)
    assert sandboxes_of(engine, workers)
    compose("stop", "worker", "orchestrator")
    assert services("State").count("exited") == 3
    assert set(services("ExitCode")) == {0}
    eventually(lambda: not sandboxes_of(engine, workers))
