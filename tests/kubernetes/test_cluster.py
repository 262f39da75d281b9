"""The Helm chart on a real cluster. Run these with scripts/test-kubernetes."""

import json
import os
import secrets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.kubernetes.release import CHART, NODE_ADDRESS, Release, is_ready, restarts
from tests.support.components import missing
from tests.support.jaeger import Jaeger
from tests.support.stack import eventually

FOLDER = os.environ.get("TOOLCELL_TEST_CLUSTER")
CALLERS, MOST_JOBS_EACH = 2, 200

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not FOLDER, reason="These need the cluster of scripts/test-kubernetes."),
]

TOOLS = '''
import time
from toolcell import Permissions, ToolContext, tool

@tool(permissions=Permissions(filesystem=True, secrets=["WORD"]), idempotent=True)
def sign(ctx: ToolContext, text: str, seconds: int) -> str:
    """Add a line to the letter."""
    print("Signing.", flush=True)
    time.sleep(seconds)
    with (ctx.workspace / "letter.txt").open("a") as letter:
        letter.write(f"{text}, {len(ctx.secrets['WORD'])}\\n")
    return text
'''


def sent(response):
    assert response.is_success, response.text
    return response.json()


class Letters:
    """Jobs that each add a line to a file, with the length of a tool's secret in it."""

    def __init__(self, api, seconds=1):
        self._api, self.ids = api, []
        tools = api.post("/v1/toolsets", files={"file": ("tools.py", TOOLS)}, data={"allow": "secret:WORD"})
        workspace = api.post("/v1/workspaces", files={"files": ("letter.txt", "Dear all,\n")})
        call = {"tool": "sign", "arguments": {"text": "{{prompt}}", "seconds": seconds}}
        self._job = {
            "model": {"steps": [[call], ["Signed {{result}}."]], "delay": 0.2},
            "toolsets": [sent(tools)["id"]],
            "workspace": sent(workspace)["id"],
        }

    def run_one(self, name):
        return self.finish(self.submit(name), name)

    def submit(self, name):
        return sent(self._api.post("/v1/jobs", json={"prompt": name, **self._job}))["id"]

    def finish(self, id, name):
        eventually(lambda: sent(self._api.get(f"/v1/jobs/{id}"))["result"], seconds=240, every=0.5)
        job = sent(self._api.get(f"/v1/jobs/{id}"))
        assert job["result"]["text"] == f"Signed {name}."
        assert self._api.get(f"/v1/jobs/{id}/files/letter.txt").text == f"Dear all,\n{name}, 17\n"
        self.ids.append(id)
        return job

    @contextmanager
    def under_load(self):
        """No request is repeated, so any that fails is a failure of the test."""
        done = threading.Event()

        def keep_running(caller):
            for number in range(MOST_JOBS_EACH):
                if not done.is_set():
                    self.run_one(f"caller {caller}, job {number}")
            assert done.is_set(), "The load ended before the test did."

        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(keep_running, caller) for caller in range(CALLERS)]
            try:
                yield
            finally:
                done.set()
        for caller in callers:
            caller.result()


class Session:
    def __init__(self, api):
        self._api, self._path = api, f"/v1/sessions/{sent(api.post('/v1/sessions', json={}))['id']}"

    def run(self, code):
        result = sent(self._api.post(f"{self._path}/python", json={"code": code}))
        assert not result.get("error") and not result.get("lost"), result
        return result["output"]["stdout"].strip()


@contextmanager
def new_release(namespace):
    release = Release(f"{namespace}-{secrets.token_hex(2)}", Path(FOLDER))
    try:
        yield release
    finally:
        release.describe()
        release.kubectl("delete", "deployments,statefulsets", "--all")
        release.kubectl("delete", "pods", "--all", "--grace-period=0", "--force")


@pytest.fixture(scope="class")
def trial():
    with new_release("trial") as release:
        for name in ("first", "second"):
            release.provide_volume(name)
        values = {
            "redis": {"trial": {"password": secrets.token_hex(16)}},
            "api": {"tokens": {"default": release.token}},
            "orchestrator": {"secrets": {"GOOGLE_API_KEY": "a-key-for-no-provider"}},
            "worker": {"secrets": {"WORD": "seventeen-letters"}},
            "env": {
                "OTEL_TRACES_EXPORTER": "zipkin_json",
                "OTEL_EXPORTER_ZIPKIN_ENDPOINT": "http://toolcell-jaeger:4318/api/v2/spans",
            },
        }
        release.notes = release.install(values, f"--values={CHART / 'trial.yaml'}")
        release.wait_until_settled()
        yield release


@pytest.fixture(scope="class")
def api(trial):
    with trial.connect("api", 8700) as http:
        yield http


def inside(release, role, *command, container=None):
    return release.kubectl("exec", f"deployment/toolcell-{role}", "-c", container or role, "--", *command)


class TestTrial:
    def test_the_commands_in_the_notes_work(self, trial):
        commands = [line for line in trial.notes.splitlines() if line.startswith("  kubectl")]
        printed = [
            subprocess.check_output(command, shell=True, text=True)
            for command in commands
            if "port-forward" not in command
        ]
        assert all(pod in printed[1] for pod in trial.pods("worker"))
        assert printed[2] == trial.token

    def test_a_job_with_files_runs_and_jaeger_has_its_trace(self, trial, api):
        job = Letters(api).run_one("Ada")
        with trial.connect("jaeger", 16686) as http:
            jaeger = Jaeger(str(http.base_url), {})
        assert jaeger.trace(job["trace_id"], until=lambda trace: trace.roots and trace.named("attempt"))

    def test_each_secret_reaches_one_role_and_none_reaches_the_engine(self, trial):
        own = {"api": trial.token, "orchestrator": "a-key-for-no-provider", "worker": "seventeen-letters"}
        for role, secret in own.items():
            variables = inside(trial, role, "env")
            assert [each for each in own.values() if each in variables] == [secret]
        assert "TOOLCELL_REDIS_URL" not in inside(trial, "worker", "env", container="engine")

    def test_a_worker_admits_what_fits_its_engines_limit(self, trial):
        status = json.loads(inside(trial, "api", "toolcell", "status", "--json"))
        (memory,) = (role["memory"] for role in status["roles"] if role["name"] == "worker")
        assert memory["budget_bytes"] == (2048 - 512) * 2**20

    def test_no_job_and_no_variable_is_lost_to_an_upgrade_or_to_the_end_of_a_pod(self, trial, api):
        letters, session = Letters(api), Session(api)
        session.run("count = 0; open('kept.txt', 'w').write('kept')")

        def count_until_settled(**expected):
            """The session is in use all along, so only a drain can have saved its last count."""
            with ThreadPoolExecutor() as pool:
                settled = pool.submit(trial.wait_until_settled, **expected)
                count = int(session.run("print(count)"))
                while not settled.done():
                    count += 1
                    assert session.run("count += 1; print(count)") == str(count)
                    time.sleep(0.5)
                settled.result()

        with letters.under_load():
            old = {pod for role in ("api", "orchestrator", "worker") for pod in trial.pods(role)}
            trial.upgrade("settings.retention_seconds=6048000")
            count_until_settled(without=old)
            during_upgrade = len(letters.ids)

            # This one has the session. With no second, a direct call would give up before a new pod is ready.
            (worker,) = trial.pods("worker")
            trial.kubectl("scale", "deployment/toolcell-worker", "--replicas=2")
            count_until_settled(workers=2)
            trial.kubectl("delete", "pod", worker, "--wait=false")
            count_until_settled(workers=2, without={worker})
            trial.kubectl("scale", "deployment/toolcell-worker", "--replicas=1")
            count_until_settled()

        assert len(letters.ids) > during_upgrade > 0
        assert session.run("print(open('kept.txt').read())") == "kept"
        assert "TOOLCELL_RETENTION_SECONDS=6048000\n" in inside(trial, "worker", "env")
        print(f"{during_upgrade} jobs ran during the upgrade, and {len(letters.ids)} in all.")

    def test_a_call_runs_again_when_its_pod_is_deleted_with_no_time_to_drain(self, trial, api):
        letters = Letters(api, seconds=10)
        ((name, pod),) = trial.pods("worker").items()
        id = letters.submit("Edsger")
        with api.stream("GET", f"/v1/jobs/{id}/events") as events:
            assert any("Signing." in line for line in events.iter_lines())
        stop_process_of(pod)
        trial.kubectl("delete", "pod", name, "--grace-period=1", "--wait=false")
        letters.finish(id, "Edsger")
        assert "tool_retry" in api.get(f"/v1/jobs/{id}/events").text
        trial.wait_until_settled(without={name})

    def test_a_deleted_job_leaves_the_volume_of_redis(self, trial, api):
        def is_on_the_volume(text):
            search = 'grep -rlF "$0" /data || true'
            return trial.kubectl("exec", "toolcell-redis-0", "--", "sh", "-c", search, text)

        prompt = secrets.token_hex(8)
        job = Letters(api).run_one(prompt)
        assert is_on_the_volume(prompt)
        sent(api.delete(f"/v1/jobs/{job['id']}"))
        eventually(lambda: not is_on_the_volume(prompt), every=1)

    def test_an_outage_of_redis_restarts_nothing_but_a_hung_worker_is_restarted(self, trial, api):
        """Both at once, since each must outlast the liveness probe."""
        letters = Letters(api)
        (worker,) = trial.pods("worker")
        trial.kubectl("scale", "statefulset/toolcell-redis", "--replicas=0")
        stop_process_of(trial.pods()[worker])

        def is_being_restarted():
            return "failed liveness probe" in trial.kubectl("events", f"--for=pod/{worker}")

        eventually(is_being_restarted, seconds=180, every=1)
        assert not any(is_ready(pod) for role in ("api", "orchestrator") for pod in trial.pods(role).values())
        trial.kubectl("scale", "statefulset/toolcell-redis", "--replicas=1")
        eventually(lambda: restarts(trial.pods()[worker]), every=1)
        trial.wait_until_settled()

        assert [name for name, pod in trial.pods().items() if restarts(pod)] == [worker]
        assert "engine" not in restarts(trial.pods()[worker])
        eventually(lambda: api.get("/health").is_success)
        letters.run_one("Grace")


def stop_process_of(pod):
    """From outside, since a container's first process ignores a SIGSTOP from within."""
    id = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    ctr = ["ctr", f"--address={FOLDER}/containerd.sock", "--namespace=k8s.io"]
    subprocess.run([*ctr, "tasks", "kill", "--signal=SIGSTOP", id], check=True)


@pytest.fixture
def outside(tmp_path):
    """A Redis, its Sentinel and an S3 server, on the node and not in the cluster."""
    password = secrets.token_hex(16)
    (tmp_path / "s3/bucket").mkdir(parents=True)
    (tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main {NODE_ADDRESS} 6379 1\nsentinel auth-pass main {password}\n"
    )
    server = ["redis-server", "--bind", NODE_ADDRESS, "--requirepass", password]
    commands = [
        [*server, "--appendonly", "yes", "--appendfsync", "always"],
        [server[0], "sentinel.conf", *server[1:], "--sentinel"],
        [
            "rclone",
            "serve",
            "s3",
            "s3",
            f"--addr={NODE_ADDRESS}:9000",
            f"--auth-key=tester,{password}",
            "--config=",
        ],
    ]
    with ExitStack() as started:
        for command in commands:
            try:
                process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)
            except FileNotFoundError:
                missing(f"{command[0]} is not on the path.")
            started.enter_context(process)
            started.callback(process.kill)
        yield password


def test_a_job_runs_with_an_outside_redis_and_bucket_and_existing_secrets(outside, tmp_path):
    with new_release("outside") as release:
        url = f"redis+sentinel://:{outside}@{NODE_ADDRESS}/main?sentinel_password={outside}"
        existing = {
            "redis": {"url": url},
            "store": {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": outside},
            "api": {"tokens.toml": f'[api_tokens]\ndefault = "{release.token}"'},
            "worker": {"WORD": "seventeen-letters"},
        }
        for name, data in existing.items():
            release.create("Secret", name, stringData=data)
        endpoint = f"http://{NODE_ADDRESS}:9000"
        values = {name: {"existingSecret": name} for name in existing} | {
            "api": {"tokenFileSecret": "api"},
            "env": {"AWS_ENDPOINT": endpoint, "AWS_METADATA_ENDPOINT": endpoint, "AWS_ALLOW_HTTP": True},
            "networkPolicy": {"egress": {"all": [{"to": [{"ipBlock": {"cidr": f"{NODE_ADDRESS}/32"}}]}]}},
        }
        values["store"]["url"] = "s3://bucket/toolcell"
        release.install(values)
        release.wait_until_settled()
        with release.connect("api", 8700) as api:
            Letters(api).run_one("Ada")
        assert any(b"Ada, 17" in path.read_bytes() for path in tmp_path.rglob("s3/**/*") if path.is_file())
