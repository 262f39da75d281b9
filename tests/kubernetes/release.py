"""A release of the chart on the cluster that scripts/test-kubernetes has started."""

import json
import secrets
import subprocess
from contextlib import closing

import httpx2

from tests.support.components import PROJECT
from tests.support.stack import eventually

CHART = PROJECT / "deploy/helm/toolcell"
NODE_ADDRESS = "10.244.0.1"


def run(*command, input=None):
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Release:
    def __init__(self, namespace, folder):
        self.namespace, self._folder, self.token = namespace, folder, secrets.token_hex(16)
        self._values = {
            "image": "toolcell.test/toolcell:1",
            "imagePullPolicy": "Never",
            "redis": {"trial": {"image": "toolcell.test/redis:1"}},
            "jaeger": {"trial": {"image": "toolcell.test/jaeger:1"}},
            "settings": {"base_image": (folder / "base-image").read_text(), "load_seconds": 240},
            "api": {"replicas": 1},
            "orchestrator": {"replicas": 1},
            "worker": {
                "replicas": 1,
                "resources": {"requests": {"cpu": "50m"}},
                "engine": {
                    "image": "toolcell.test/engine:1",
                    "memory": "2Gi",
                    "cpuRequest": 0.25,
                    "storage": "2Gi",
                    "preload": {"hostPath": {"path": str(folder / "preload")}},
                },
            },
        }
        run("kubectl", "create", "namespace", namespace)

    def kubectl(self, *arguments, input=None):
        return run("kubectl", "--namespace", self.namespace, *arguments, input=input)

    def helm(self, *arguments, input=None):
        return run("helm", "--namespace", self.namespace, *arguments, input=input)

    def create(self, kind, name, **fields):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        return json.loads(self.kubectl("create", "--filename=-", "--output=json", input=json.dumps(manifest)))

    def provide_volume(self, name):
        """The cluster has no provisioner."""
        (path := self._folder / f"{self.namespace}-{name}").mkdir()
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        }
        self.create("PersistentVolume", path.name, spec=spec)

    def install(self, values, *options):
        """Returns the chart's notes."""
        common = self._folder / f"{self.namespace}.json"
        common.write_text(json.dumps(self._values))
        files = [f"--values={common}", "--values=-"]
        return self.helm("install", "toolcell", CHART, *options, *files, input=json.dumps(values))

    def upgrade(self, *settings):
        self.helm("upgrade", "toolcell", CHART, "--reuse-values", *(f"--set={each}" for each in settings))

    def pods(self, component=None):
        """By name, with those that are ending."""
        selector = [f"--selector=app.kubernetes.io/component={component}"] if component else []
        found = json.loads(self.kubectl("get", "pods", "--output=json", *selector))["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def wait_until_settled(self, workers=1, without=()):
        """Every pod is ready, and those named are gone."""

        def is_settled():
            pods = self.pods()
            if sum("-worker-" in name for name in pods) != workers or pods.keys() & without:
                return False
            return all(map(is_ready, pods.values()))

        eventually(is_settled, seconds=400, every=1)

    def connect(self, component, port):
        """An HTTP client that reaches the component's ready pods through loopback, as an ingress would."""
        spec = {
            "type": "NodePort",
            "selector": {"app.kubernetes.io/component": component},
            "ports": [{"port": port}],
        }
        node_port = self.create("Service", f"test-{component}", spec=spec)["spec"]["ports"][0]["nodePort"]
        http = httpx2.Client(
            base_url=f"http://127.0.0.1:{node_port}",
            # A connection that is kept would stay with one pod, and could be closed as a request sets out.
            headers={"Authorization": f"Bearer {self.token}", "Connection": "close"},
            timeout=300,
            trust_env=False,
        )

        def answers():
            try:
                return http.get("/")
            except httpx2.TransportError:
                return False

        eventually(answers, every=0.2)
        return closing(http)

    def describe(self):
        logs = [
            "logs",
            "--selector=app.kubernetes.io/component in (api,orchestrator,worker)",
            "--all-containers",
            "--prefix",
        ]
        warnings = ["get", "events", "--field-selector=type=Warning"]
        for arguments in (["get", "pods"], warnings, [*logs, "--tail=6", "--ignore-errors"]):
            subprocess.run(["kubectl", "--namespace", self.namespace, *arguments])


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def restarts(pod):
    status = pod["status"]
    containers = status["containerStatuses"] + status.get("initContainerStatuses", [])
    return {each["name"]: each["restartCount"] for each in containers if each["restartCount"]}
