"""deploy/, against a real Kubernetes API server. test_pods.py runs what it describes."""

import pytest
import yaml

from modelshelf_sidecar.config.settings import load_settings
from support.helpers import write
from support.kubernetes import DEPLOY, ApiServer, documents, find, render, tool

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("kubernetes")]

MODELS = "--set", "models=s3://bucket/models"
EVERYTHING = {
    "preload": ["a", "007", 1234567],
    "settings": {"name_depth": 2, "poll_rate": 0.5, "model": {"m": {"uri": "hf://o/r"}}},
    "serviceAccount": {
        "annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/r", "a/b": True}
    },
    "sidecar": {"secret": "keys", "env": {"AWS_REGION": "eu-west-1", "AWS_MAX_ATTEMPTS": 3}},
    "predictor": {"command": ["app"], "port": 9000, "env": {"MODELSHELF_TRUST_CODE": True}},
    "podLabels": {"team": 42},
    "podAnnotations": {"prometheus.io/scrape": False},
    "pod": {
        "terminationGracePeriodSeconds": 90,
        "nodeSelector": {"disk": "nvme"},
        "imagePullSecrets": [{"name": "registry"}],
    },
    "monitoring": {"dashboard": True, "labels": {"release": "prometheus"}},
    "fleet": {"enabled": True, "maxReplicas": 5},
    "replicas": None,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    server = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        yield server.start()
    finally:
        server.stop()


def test_the_chart_and_its_examples_are_admitted(cluster):
    examples = sorted(DEPLOY.glob("examples/*.values.yaml"))
    for flags in [(), ("--set", "fleet.enabled=true"), *(("-f", file) for file in examples)]:
        assert "pod/shelf created" in cluster.admit(render(*MODELS, *flags)).stdout
    assert "pod/shelf-proxy created" in cluster.admit(render(*MODELS, **EVERYTHING)).stdout
    assert len(examples) == 2


def test_the_server_does_refuse_what_is_wrong(cluster):
    for field, cause in [("hostNetwork", "restricted"), ("hostNetwrok", "unknown field")]:
        assert cause in cluster.admit(render(*MODELS, pod={field: True}), check=False).stderr


def test_an_upgrade_keeps_the_token(cluster):
    def token():
        return cluster.run("kubectl", "get", "secret/a-token", "-o", "jsonpath={.data}").stdout

    notes = cluster.run("helm", "install", "a", DEPLOY / "chart", *MODELS).stdout
    first = token()
    cluster.run("helm", "upgrade", "a", DEPLOY / "chart", *MODELS, "--set", "fleet.enabled=true")

    assert token() == first
    [command] = (line for line in notes.splitlines() if "get secret" in line)
    assert len(cluster.run("sh", "-c", command).stdout) == 48


def test_the_component_is_admitted_and_keeps_what_a_deployment_has(cluster, tmp_path):
    example = DEPLOY / "examples/kustomize"
    assert (
        cluster.admit(documents(tool("kubectl", "kustomize", example))).stdout.count("created") == 3
    )

    mine = yaml.safe_load((example / "deployment.yaml").read_text())
    other = yaml.safe_dump(mine | {"metadata": {"name": "other"}})
    pod = mine["spec"]["template"]["spec"]
    pod |= {"volumes": [{"name": "own", "emptyDir": {}}], "initContainers": [{"name": "migrate"}]}
    pod["containers"][0]["volumeMounts"] = [{"name": "own", "mountPath": "/own"}]
    component = {file.name: file.read_text() for file in DEPLOY.glob("kustomize/*")}
    write(tmp_path / "component", component)
    write(tmp_path, {"mine.yaml": yaml.safe_dump(mine), "other.yaml": other})
    write(
        tmp_path,
        {"kustomization.yaml": "resources: [mine.yaml, other.yaml]\ncomponents: [component]"},
    )
    objects = documents(tool("kubectl", "kustomize", tmp_path))

    pod = find(objects, "Deployment", "scoring")["spec"]["template"]["spec"]
    assert [container["name"] for container in pod["initContainers"]] == ["modelshelf", "migrate"]
    assert [mount.get("readOnly") for mount in pod["containers"][0]["volumeMounts"]] == [None, True]
    assert len(pod["volumes"]) == 2
    assert find(objects, "Deployment", "other") == yaml.safe_load(other)


def test_kserves_container_is_admitted_as_it_would_be_injected(cluster):
    given = yaml.safe_load((DEPLOY / "examples/kserve-storage-container.yaml").read_text())
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kserve"}}

    admitted = cluster.admit([pod | {"spec": {"containers": [given["spec"]["container"]]}}])

    assert "pod/kserve created" in admitted.stdout


def test_the_operators_objects_have_the_rules_and_select_the_pods():
    objects = render(*MODELS, monitoring={"podMonitor": True, "rules": True})
    pod, monitor = (
        find(objects, "Deployment")["spec"]["template"],
        find(objects, "PodMonitor")["spec"],
    )

    rules = yaml.safe_load((DEPLOY / "chart/files/alerts.yaml").read_text())
    assert find(objects, "PrometheusRule")["spec"] == rules
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    containers = *pod["spec"]["initContainers"], *pod["spec"]["containers"]
    sidecar, gateway = monitor["podMetricsEndpoints"]
    assert [sidecar["port"], gateway["port"]] == [c["ports"][0]["name"] for c in containers]
    assert find(objects, "Secret", gateway["authorization"]["credentials"]["name"])


@pytest.mark.parametrize(
    ("cache", "limit", "budget"),
    [
        ({}, 20 << 30, 18 << 30),
        ({"size": "100GB", "budget": "50 %"}, 10**11, 5 * 10**10),
        ({"size": "1.5 tib", "budget": "1Ti"}, 3 << 39, 1 << 40),
        ({"size": 20_000_000_000, "budget": 15_000_000_000}, 2 * 10**10, 15 * 10**9),
    ],
)
def test_the_budget_is_below_the_volumes_limit(cache, limit, budget, tmp_path):
    objects = render(*MODELS, **EVERYTHING, cache=cache)
    write(tmp_path, find(objects, "ConfigMap", "shelf-config")["data"])
    settings = load_settings({"config": tmp_path / "config.yaml"}, {})

    volumes = find(objects, "StatefulSet")["spec"]["template"]["spec"]["volumes"]
    assert volumes[0]["emptyDir"] == {"sizeLimit": str(limit)}
    assert (settings.disk_budget.bytes_of(0), settings.preload) == (budget, ("a", "007", "1234567"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("models=", "--set models="),
        ("cache.budget=20Gi", "below cache.size"),
        ("cache.budget=100%", "below cache.size"),
        ("cache.budget=80", "such as 18Gi"),
        ("sidecar.env.MODELSHELF_DISK_BUDGET=80%", "out of sidecar.env"),
        ("pod.volumes={a}", "makes pod.volumes itself"),
        ("fleet.enabled=true,replicas=null", "set fleet.maxReplicas"),
        ("cache.size=big", "is not a size"),
        ("settings.disk_budget=1Ti", "size the cache under"),
        ("cache.sizeLimit=1Gi", "sizeLimit"),
    ],
)
def test_wrong_values_are_told_why(setting, cause):
    done = tool("helm", "template", DEPLOY / "chart", *MODELS, "--set", setting, check=False)

    assert (done.returncode, cause in done.stderr) == (1, True)
