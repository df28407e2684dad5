"""The images, and the pods and the Compose file that use them, run as processes."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml

from support.containers import Container
from support.helpers import MiB, accepts, allocated, read, until, write
from support.kubernetes import DEPLOY, documents, find, render, tool
from support.models import place, trained
from support.pod import POD_IP, Pod
from support.s3 import KEY, SECRET
from support.servers import Triton
from support.sidecar import ask

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("images"), pytest.mark.timeout(900)]

CACHE = "/var/cache/modelshelf"


@pytest.fixture(scope="module")
def images(builder):
    gateway = DEPLOY / "gateway.Dockerfile"
    return {
        "modelshelf": builder.build(DEPLOY / "sidecar.Dockerfile"),
        "predictor": builder.build(gateway, EXTRAS="sklearn"),
        "service": builder.build(gateway, "example", EXTRAS="sklearn"),
    }


@pytest.fixture
def credentials(images, inner_bucket):
    """It names `images`, which cannot be built once the network is the test's own."""
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    keys |= {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    return {"kind": "Secret", "metadata": {"name": "modelshelf"}, "stringData": keys}


def from_the_chart(credentials, bucket, images, folder, *flags, **values):
    objects = render(*flags, models=bucket.uri, sidecar={"secret": "modelshelf"}, **values)
    return Pod(find(objects, "Deployment"), [*objects, credentials], images, folder)


def predict(pod, name, instances):
    signed = {"Authorization": f"Bearer {(pod.volumes['token'] / 'token').read_text()}"}
    body = {"instances": instances}
    return ask(8080, "POST", f"/v1/models/{name}:predict", body, signed, POD_IP).json


def test_the_sidecars_image_is_small_and_has_no_ml_library(images):
    installed = images["modelshelf"].root / "opt/modelshelf"

    assert allocated(installed) < 100 * MiB
    assert not [*installed.glob("lib/*/site-packages/numpy"), *installed.glob("bin/pip")]
    assert {image.config["User"] for image in images.values()} == {"65532:65532", "65533:65533"}


def test_the_charts_pod(credentials, inner_bucket, images, tmp_path):
    import joblib
    from sklearn.linear_model import LinearRegression

    model, rows = trained(LinearRegression())
    for number in range(8):
        model.padding = os.urandom(MiB)
        joblib.dump(model, place(tmp_path / f"up/m{number}/1/model.joblib"))
    inner_bucket.put(read(tmp_path / "up"))
    values = {"cache": {"size": "4Mi"}, "preload": ["m0"]}
    values["predictor"] = {"env": {"MODELSHELF_TRUST_CODE": True}}
    expected = {"predictions": pytest.approx(model.predict(rows).tolist())}

    with from_the_chart(credentials, inner_bucket, images, tmp_path / "pod", **values) as pod:
        sidecar, gateway = pod.containers.values()
        assert "m0" in sidecar.run("modelshelf", "ls").stdout
        assert [predict(pod, f"m{n}", rows.tolist()) for n in range(8)] == [expected] * 8
        assert allocated(pod.volumes["cache"]) < 4 * MiB
        assert [psutil.Process(c.process.pid).uids().real for c in (sidecar, gateway)] == [
            65532,
            65533,
        ]
        assert "Read-only" in gateway.run("touch", f"{CACHE}/x").stderr
        assert "Read-only" in sidecar.run("touch", "/tmp/x").stderr
        assert SECRET not in gateway.run("env").stdout
        assert ask(8080, "POST", "/v1/models/m0:predict", host=POD_IP).status == 401
        assert b"modelshelf_hits_total" in ask(9077, "GET", "/metrics", host=POD_IP).json
        assert b"<title>" in ask(8077, "GET", "/").json  # as through `kubectl port-forward`

        assert accepts(8081)

        [inside] = psutil.Process(sidecar.process.pid).children()
        inside.kill()
        assert predict(pod, "m7", rows.tolist()) == expected
        assert ask(8080, "GET", "/v2/health/ready", host=POD_IP).status == 200
        assert predict(pod, "m1", rows.tolist()) == expected
        assert sidecar.process.poll() is None  # So to Kubernetes, no container has restarted.
        assert pod.terminate() == {"predictor": 0, "modelshelf": 0}


def test_a_rollout_with_wrong_credentials_stops(credentials, inner_bucket, images, tmp_path):
    inner_bucket.put({"m/model.onnx": "onnx"})
    credentials["stringData"]["AWS_SECRET_ACCESS_KEY"] = "wrong"
    pod = from_the_chart(credentials, inner_bucket, images, tmp_path / "pod")

    def probe():
        return accepts(8080) and ask(8080, "GET", "/v2/health/ready", host=POD_IP).json

    try:
        for name in "modelshelf", "predictor":
            pod.start(name)
        until(lambda: "source denies access" in str(probe()), seconds=60)
    finally:
        pod.__exit__()


def test_the_example_for_triton(credentials, inner_bucket, images, builder, pytestconfig, tmp_path):
    triton, venv = Triton(tmp_path, pytestconfig.option.triton), Path(pytestconfig.option.triton)
    (program, *flags), env = triton.command()
    [backends] = (flag for flag in flags if "backend-directory" in flag)
    write(tmp_path, {"image/bin/tritonserver": f'#!/bin/sh\nexec {program} {backends} "$@"'})
    (tmp_path / "image/bin/tritonserver").chmod(0o755)
    python = Path(sys.base_prefix)
    folders = tmp_path / "image", venv, *[python] * (python != Path("/usr"))
    server = builder.base.with_programs(
        *folders, PYTHONPATH=env["PYTHONPATH"], LD_LIBRARY_PATH=python / "lib"
    )
    inner_bucket.put(triton.model("a", 1, 5) | triton.model("b", 1, 7))
    example, images = ("-f", DEPLOY / "examples/triton.values.yaml"), images | {"server": server}

    with from_the_chart(credentials, inner_bucket, images, tmp_path / "pod", *example) as pod:
        assert [predict(pod, name, [1])["predictions"] for name in "ab"] == [[6], [8]]
        assert set(pod.terminate().values()) == {0}


def test_the_components_pod(credentials, images, tmp_path):
    upload = Container(images["service"], credentials["stringData"], {}, tmp_path / "log")
    assert upload.run("python", "fill_bucket.py").returncode == 0
    objects = documents(tool("kubectl", "kustomize", DEPLOY / "examples/kustomize"))

    with Pod(find(objects, "Deployment"), [*objects, credentials], images, tmp_path / "pod") as pod:
        assert "fetched 'acme' version 1 for a preload" in pod.containers["modelshelf"].log
        assert score("bolt") == {"score": pytest.approx(20), "version": 1}


def test_kserves_storage_container(credentials, inner_bucket, images, tmp_path):
    given = yaml.safe_load((DEPLOY / "examples/kserve-storage-container.yaml").read_text())
    inner_bucket.put({"m/1/w": "w"})
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o777)
    mounts = {"/mnt/models": (volume, False)}
    container = Container(images["modelshelf"], credentials["stringData"], mounts, tmp_path / "log")

    done = container.run(
        *given["spec"]["container"]["command"], f"{inner_bucket.uri}/m", "/mnt/models"
    )

    assert (done.stderr, read(volume)) == ("", {"1/w": b"w"})


def test_the_compose_file(images, builder, own_network, pytestconfig, tmp_path):
    compose = json.loads(
        tool("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json").stdout
    )
    services, minio = compose["services"], Path(pytestconfig.option.minio).parent.parent
    by_name = {"minio": builder.base.with_programs(minio), "sidecar": images["modelshelf"]}
    write(tmp_path, {"hosts": f"127.0.0.1 localhost {' '.join(services)}"})
    cache = tmp_path / "cache"  # An engine gives a new volume what the image has in its place.
    cache.mkdir()
    os.chown(cache, (images["modelshelf"].root / CACHE[1:]).stat().st_uid, -1)

    def up(name):
        service, mounts = services[name], {"/etc/hosts": (tmp_path / "hosts", True)}
        for path in service.get("tmpfs", () if service.get("read_only") else ["/tmp"]):
            (tmp_path / name).mkdir()
            (tmp_path / name).chmod(0o777)
            mounts[path] = tmp_path / name, False
        for volume in service.get("volumes", ()):
            mounts[volume["target"]] = cache, volume.get("read_only", False)
        for secret in service.get("secrets", ()):
            mounts[secret["target"]] = Path(compose["secrets"][secret["source"]]["file"]), True
        image, log = by_name.get(name, images["service"]), tmp_path / f"{name}.log"
        container = Container(image, service["environment"], mounts, log, name == "minio" and 1000)
        process = running.enter_context(container.start(args=service["command"]).process)
        running.callback(process.kill)
        running.callback(lambda: print(container.log))
        return container

    with ExitStack() as running:
        up("minio")
        assert up("upload").process.wait(60) == 0
        sidecar = up("sidecar")
        until(lambda: not sidecar.run(*services["sidecar"]["healthcheck"]["test"][1:]).returncode)
        up("service")
        until(lambda: accepts(8000), seconds=60)

        assert score("coda") == {"score": pytest.approx(30), "version": 1}
        assert (
            ask(8077, "GET", "/v1/stats", None, {"Authorization": "Bearer demo"}).json["misses"]
            == 1
        )


def score(customer):
    headers = {"Content-Type": "application/json"}
    return ask(8000, "POST", f"/customers/{customer}/score", "[1, 2, 3, 4]", headers, POD_IP).json
