"""The Helm chart, as Helm lints and renders it. tests/kubernetes installs it."""

import json
import re
import shutil
import subprocess
import tomllib
from functools import cache
from ipaddress import ip_address, ip_network

import pytest
import yaml

from tests.support.components import PROJECT, missing
from toolcell_proto.routing import QUEUES
from toolcell_runtime.role import SAVING_SECONDS
from toolcell_runtime.settings import Settings, load_settings

CHART = PROJECT / "deploy/helm/toolcell"
ROLES = ("api", "orchestrator", "worker")
TOKEN = "a-token-of-twenty-four-x"

TRIAL = yaml.safe_load((CHART / "trial.yaml").read_text()) | {
    "image": "toolcell",
    "redis": {"trial": {"enabled": True, "password": "0123456789abcdef"}},
    "api": {"tokens": {"default": TOKEN}},
    "orchestrator": {"secrets": {"GOOGLE_API_KEY": "key"}},
    "worker": {"secrets": {"WORD": "word"}, "engine": {"memory": "1536Mi", "cpu": 6}},
    "settings": {
        "drain_seconds": 600.5,
        "retention_seconds": 6_048_000,
        "images": ["a/*", "b/*"],
        "ceiling": {"memory": "2GB", "allow": ["network"]},
        "secret_hosts": {"WORD": ["example.com"]},
        "trust_proxy": True,
    },
    "env": {"NOTE": 'costs $$5: $(HOME)\n"é"'},
}


@cache
def manuals_values():
    """The example for real use, with scaling."""
    manual = (PROJECT / "docs/kubernetes.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])


def helm(*arguments, values):
    program = shutil.which("helm") or missing("helm is not on the path.")
    command = [program, *arguments, CHART, "--kube-version=1.29.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="toolcell"):
    """The objects, by their kind and component."""
    done = helm("template", release, "--api-versions=keda.sh/v1alpha1", values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"].rpartition("-")[2]): each for each in objects}


@pytest.fixture(scope="module")
def trial():
    return render(TRIAL)


@pytest.fixture(scope="module")
def production():
    return render(manuals_values())


def pod_of(objects, role):
    return objects["Deployment", role]["spec"]["template"]["spec"]


def variables_of(objects, role):
    """Those that are not secret, as Kubernetes gives them to the process."""
    given = pod_of(objects, role)["containers"][0]["env"]
    return {each["name"]: each["value"].replace("$$", "$") for each in given if "value" in each}


def test_the_chart_passes_helms_lint():
    linted = helm("lint", "--strict", values=TRIAL)
    assert (linted.returncode, "cannot be installed" in linted.stderr) == (0, False), linted.stdout


def test_the_chart_names_this_release_and_its_images():
    chart, values = (yaml.safe_load((CHART / name).read_text()) for name in ("Chart.yaml", "values.yaml"))
    assert (
        chart["appVersion"] == tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["version"]
    )
    assert values["redis"]["trial"]["image"] == Settings().redis_image
    assert values["jaeger"]["trial"]["image"] == Settings().jaeger_image


def test_settings_arrive_as_written_and_agree_with_the_engines_limits(trial, monkeypatch):
    variables = variables_of(trial, "worker")
    assert variables["NOTE"] == TRIAL["env"]["NOTE"]
    for name in filter(lambda name: name.startswith("TOOLCELL_"), variables):
        monkeypatch.setenv(name, variables[name])
    chosen = {"home": "/data", "store": "/store/toolcell", "jaeger_url": "http://localhost:16686"}
    assert load_settings() == Settings(**TRIAL["settings"], **chosen, engine_memory=1536 * 2**20)

    pod = pod_of(trial, "worker")
    resources = pod["initContainers"][0]["resources"]
    assert resources["limits"] == {"memory": "1536Mi", "cpu": 6}
    assert resources["requests"]["memory"] == "1536Mi"
    assert "--concurrency=12" in pod["containers"][0]["args"]


def test_a_pod_has_time_to_drain_and_its_engine_outlives_the_worker(trial, production):
    for objects, drain_seconds in ((trial, 600.5), (production, Settings().drain_seconds)):
        grace = {
            role: pod_of(objects, role)["terminationGracePeriodSeconds"] - drain_seconds for role in ROLES
        }
        assert min(grace.values()) >= 15
        assert grace["worker"] >= SAVING_SECONDS + 30
    assert pod_of(trial, "worker")["initContainers"][0]["restartPolicy"] == "Always"


def test_only_the_engine_is_privileged_and_nothing_of_a_node_is_mounted(trial):
    pods = [each["spec"]["template"]["spec"] for each in trial.values() if "template" in each.get("spec", {})]
    containers = [each for pod in pods for each in pod["containers"] + (pod.get("initContainers") or [])]
    unconfined = [each for each in containers if not each["securityContext"].get("runAsNonRoot")]
    assert [each["name"] for each in unconfined] == ["engine"]
    assert "ecret" not in json.dumps(unconfined)
    assert "hostPath" not in json.dumps(pods)
    assert {pod["automountServiceAccountToken"] for pod in pods} == {False}


def test_each_role_is_given_only_its_own_secrets(trial, production):
    def secrets_of(objects, role):
        text = json.dumps(pod_of(objects, role))
        return set(re.findall(r'"(?:secretRef|secretKeyRef)": \{[^}]*"name": "toolcell-([\w-]+)"', text))

    assert [secrets_of(trial, role) for role in ROLES] == [{"redis", role} for role in ROLES]
    assert [secrets_of(production, role) - {"redis-url", "bucket"} for role in ROLES] == [
        {"tokens"},
        {"model-keys"},
        {"tool-secrets"},
    ]


def test_a_changed_secret_replaces_only_the_pods_that_hold_it(trial):
    changed = render(TRIAL | {"orchestrator": {"secrets": {"GOOGLE_API_KEY": "another"}}})
    assert [key for key in trial if trial[key] != changed[key] and key[0] != "Secret"] == [
        ("Deployment", "orchestrator")
    ]


def test_the_network_policy_opens_only_what_each_part_needs(trial):
    def rules(component, direction):
        return trial["NetworkPolicy", component]["spec"].get(direction, [])

    def reaches(role, address):
        blocks = [
            peer["ipBlock"]
            for rule in rules(role, "egress")
            for peer in rule.get("to", ())
            if "ipBlock" in peer
        ]
        return any(
            not any(ip_address(address) in ip_network(each) for each in block["except"]) for block in blocks
        )

    assert [part for part in (*ROLES, "redis", "jaeger") if rules(part, "ingress")] == [
        "api",
        "redis",
        "jaeger",
    ]
    assert rules("redis", "egress") == rules("jaeger", "egress") == []
    assert [role for role in ROLES if reaches(role, "203.0.113.1")] == ["orchestrator", "worker"]
    assert not any(reaches("worker", each) for each in ("10.96.0.1", "169.254.169.254", "192.168.0.1"))


def test_every_queue_scales_the_role_that_serves_it(production):
    def watched(role):
        triggers = production["ScaledObject", role]["spec"]["triggers"]
        return [each["metadata"]["valueLocation"].removesuffix(".oldest_seconds") for each in triggers]

    assert (*watched("worker"), *watched("orchestrator")) == QUEUES
    assert (
        "replicas" not in production["Deployment", "worker"]["spec"]
    )  # Or an upgrade would undo the scaling.
    assert production["NetworkPolicy", "orchestrator"]["spec"]["ingress"][0]["ports"] == [{"port": 8701}]


def test_no_callers_means_nobody_and_a_long_name_still_fits():
    objects = render(TRIAL | {"networkPolicy": {"apiFrom": []}}, release="r" * 53)
    assert "ingress" not in objects["NetworkPolicy", "api"]["spec"]
    assert len(objects["StatefulSet", "redis"]["metadata"]["name"]) <= 52
    assert max(len(each["metadata"]["name"]) for each in objects.values()) <= 63


@pytest.mark.parametrize(
    ("values", "complaints"),
    [
        ({}, ["Set `image`", "one of `redis.url`", "one of `store.url`", "Set `api.tokens.default`"]),
        (
            {
                "redis": {"url": "redis://redis:6379"},
                "store": {"url": "/data/files"},
                "jaeger": {"trial": {"enabled": True}},
                "networkPolicy": {"enabled": False},
                "api": {
                    "tokens": {"a": "hunter2", "b": "hunter2"},
                    "ingress": {"enabled": True, "host": "a"},
                },
                "worker": {"engine": {"args": ["-H=tcp://0.0.0.0:2375"]}},
            },
            [
                "has no password",
                "lost with the pod",
                "has no login",
                "`api.tokens.a` must be 16",
                "are the same",
                "Without TLS",
                "cannot add a --host",
            ],
        ),
        (
            {
                "redis": {"url": "redis://:hunter2@redis"},
                "env": {"OPENAI_API_KEY": "hunter2", "TOOLCELL_SECRET_WORD": "hunter2"},
                "settings": {"api_tokens": {"a": "hunter2"}, "engine_memory": "64GB", "cpus": 4},
                "orchestrator": {"existingSecret": "all", "autoscaling": {"enabled": True, "maxReplicas": 1}},
                "worker": {
                    "existingSecret": "all",
                    "engine": {"memory": "512Mi"},
                    "nodeSelector": {"a": "b"},
                },
                "store": {"trial": {"enabled": True}},
            },
            [
                "`env.OPENAI_API_KEY` cannot be set there. Use `orchestrator.secrets`",
                "Use `worker.secrets`",
                "Use `api.tokens`",
                "Use `worker.engine.memory`",
                "No sandbox could start",
                "at least 1Gi",
                "another's keys",
                "the same `nodeSelector`",
                "needs KEDA",
                "must be from 1 to",
                "Add a rule for Redis",
            ],
        ),
        ({"workers": {}, "worker": {"engine": {"memory": "8GB"}}}, ["workers", "memory"]),
    ],
)
def test_values_that_are_unsafe_are_refused_all_at_once_and_no_secret_is_shown(values, complaints):
    refused = helm("template", "toolcell", values=values)
    assert refused.returncode != 0
    assert [each for each in complaints if each not in refused.stderr] == []
    assert "hunter2" not in refused.stderr
