"""A real Prometheus scrapes a sidecar, and evaluates the shipped alerts and dashboard."""

import json
import re
import subprocess
import time
from urllib.parse import urlencode

import pytest
import yaml

from modelshelf import InvalidModel
from support.gateway import LOADER
from support.helpers import MiB, accepts, content, free_port, until, write
from support.kubernetes import DEPLOY
from support.relay import Answer
from support.sidecar import OFTEN, ask

FILES = DEPLOY / "chart/files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FILES / "grafana.json").read_text())


class Prometheus:
    def __init__(self, folder, *ports):
        job = {
            "job_name": "pods",
            "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}],
        }
        config = {"global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"}}
        config |= {"scrape_configs": [job], "rule_files": [str(FILES / "alerts.yaml")]}
        write(folder, {"prometheus.yml": yaml.safe_dump(config)})
        self.port = free_port()
        command = "prometheus", f"--web.listen-address=127.0.0.1:{self.port}"
        self.process = subprocess.Popen(command, cwd=folder)

    def get(self, what, **query):
        reply = ask(self.port, "GET", f"/api/v1/{what}?{urlencode(query)}")
        assert reply.status == 200, (query, reply.json)
        return reply.json["data"]

    def query(self, expression, **options):
        return self.get("query", query=expression, **options)["result"]

    def has_scraped(self):
        is_up = accepts(self.port) and ask(self.port, "GET", "/-/ready").status == 200
        return is_up and self.query("count_over_time(modelshelf_build_info[1m]) > 2")

    def alerts(self):
        """Those that fire, or would after their `for`."""
        alerts = self.get("alerts")["alerts"]
        assert not [a for a in alerts if re.search("[{<]", a["annotations"]["summary"])]
        return {alert["labels"]["alertname"].removeprefix("Modelshelf") for alert in alerts}


@pytest.fixture
def watched(serve, gateway, bucket, tmp_path):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "abc"} | {"huge/w": bytes(3 * MiB)})
    flags = "--disk-budget", "2.5MiB", "--ops-listen", f"127.0.0.1:{(ops := free_port())}", *OFTEN
    sidecar = serve("--models", bucket.uri, *flags)
    bucket.put({f"{word}/w": word for word in ("echo", "fail", "wait")})
    served = gateway("--sidecar", sidecar.url, *LOADER, "--workers", 1)
    prometheus = Prometheus(tmp_path / "prometheus", ops, served.port)
    try:
        until(prometheus.has_scraped, seconds=60)
        yield sidecar, served, prometheus
    finally:
        prometheus.process.kill()
        prometheus.process.wait()


@pytest.mark.outside
def test_every_alert_and_every_panel(watched, bucket, relay, attach, background, tmp_path):
    sidecar, served, prometheus = watched
    predictor, expected = attach(sidecar), set()

    def brings(*alerts):
        expected.update(alerts)
        until(lambda: prometheus.alerts() >= expected)
        assert prometheus.alerts() == expected

    predictor.load("a")
    until(lambda: prometheus.query("modelshelf_load_seconds_count > 0"))
    brings()
    for name in "bcb":
        sidecar.path(name)
    brings("CacheTooSmall")
    assert sidecar.load("huge").status == 507
    brings("NoRoom")
    bucket.put({"a/2/model.safetensors": "cut short"})
    brings("Outdated")
    bucket.put({"bad/w": "broken"})
    with pytest.raises(InvalidModel):
        predictor.load("bad")
    brings("BrokenModel")
    until(lambda: served.predict("fail", [0]) and "RequestsFailing" in prometheus.alerts())
    brings("RequestsFailing")
    served.post("/predictions/wait", str(write(tmp_path / "quick", {"go": ""})))
    until(lambda: prometheus.query('modelshelf_requests_total{model="wait"} > 0'))
    (tmp_path / "slow").mkdir()
    slow = background(served.post, "/predictions/wait", str(tmp_path / "slow"))
    time.sleep(1.5)
    (tmp_path / "slow/go").touch()
    assert slow.result().status == 200
    brings("RequestsSlow")
    for deaths in 1, 2, 3:
        served.predict("echo", [0])
        until(lambda: served.workers)[0].kill()
        until(lambda deaths=deaths: served.metrics()["worker_deaths_total"] >= deaths)
    brings("WorkersDying")
    relay.fault = lambda request: Answer(403, "AccessDenied")
    assert sidecar.load("new").status == 502
    brings("SourceFailing")

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for query in queries:
        filled = re.sub(r"\$__(range|rate_interval)", "5m", query).replace("$instance", ".*")
        values = [series["value"][1] for series in prometheus.query(filled)]
        assert values, query
        assert "NaN" not in values, query
    assert prometheus.get("label/instance/values", **{"match[]": "modelshelf_build_info"})

    [behind] = (rule["expr"] for rule in RULES if rule["alert"] == "ModelshelfPollsBehind")
    assert prometheus.query(
        behind.replace("time()", "time() + 3600")
    )  # An hour is too long to wait.
    sidecar.kill()
    until(lambda: "Down" in prometheus.alerts())
    assert {rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]} == {"ok"}
    assert (len(queries), len(RULES)) == (34, len(expected) + 2)


def test_the_docs_have_every_metric_and_every_alert(gateway, tmp_path):
    docs = DEPLOY.parent / "docs"
    exposed = gateway("--models", tmp_path / "models").get("/metrics").json.decode()

    for name in re.findall(r"^# TYPE modelshelf_(\w+)", exposed, re.MULTILINE):
        assert f"`{name}`" in (docs / "monitoring.md").read_text()
    for rule in RULES:
        assert f"`{rule['alert']}`" in (docs / "operations.md").read_text()
