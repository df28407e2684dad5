"""What a release's sidecar has stored and was given opens whole in today's."""

import hashlib

import pytest

from support.archives import Link, tar
from support.helpers import MiB, content, free_port, read, until, write
from support.relay import STALL

pytestmark = pytest.mark.outside

FILES = {
    "pinned/1/base": b"shared",
    "pinned/1/head": b"one",
    "pinned/2/base": b"shared",
    "pinned/2/head": b"two",
    "pinned/LATEST": b"1",
    "leased/w": b"leased",
    "leased/SHA256SUMS": f"{hashlib.sha256(b'leased').hexdigest()}  w".encode(),
    "packed/1/model.tar.gz": tar({"m/w": b"packed", "m/again": Link("w")}),
    "single.onnx": b"onnx",
    "ranker/w": b"ranker",
    "ranker/logs/1": b"left out",
}
ASKS = [("pinned", 2), *((name, "latest") for name in ("pinned", "leased", "packed", "single"))]
ASKS += [("chosen", "latest"), ("own", "latest")]
CONFIG = """
models: {uri}
model:
  own: ./own
  chosen: {{uri: {uri}/ranker, exclude: [logs]}}
name_depth: 1
disk-budget: 60MiB
ops_listen: 127.0.0.1:{port}
refresh_interval: off
poll_rate: 2/s
trace: trace.csv
log_format: plain
preload: [single]
memory_budget: 1GiB
"""


def stored(sidecar):
    """All that the sidecar says of its snapshots, once it has checked them."""
    until(lambda: not any(s["checking"] for m in sidecar.client.models() for s in m["snapshots"]))
    statuses = (sidecar.status(model["name"]) for model in sidecar.client.models())
    return {
        m["name"]: (m["state"], m["pinned"], m["format"], {s["path"]: s for s in m["snapshots"]})
        for m in statuses
    }


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_folder_and_a_config_file_open_whole(release, today, serve, bucket, relay, tmp_path, end):
    bucket.put(FILES)
    config = CONFIG.format(uri=bucket.uri, port=(ops := free_port()))
    write(tmp_path, {"config.yaml": config, "own/w": "own"})
    sidecar = serve("--config", tmp_path / "config.yaml", env=release.env)
    sidecar.client.pin("pinned")
    lease = sidecar.load("leased", lease_seconds=600).json["lease"]
    answers = [sidecar.load(name, version=version).json for name, version in ASKS]
    files = [read(answer["path"]) for answer in answers]
    held = sidecar.client.load("packed")
    before, disk = stored(sidecar), sidecar.client.stats()["disk"]
    getattr(sidecar, end)()
    relay.requests.clear()

    sidecar.env = today.env
    sidecar.start()

    again = [sidecar.load(name, version=version).json for name, version in ASKS]
    assert again[:-1] == [answer | {"hit": True} for answer in answers[:-1]]
    assert again[-1] == answers[-1] | {"source": str(tmp_path / "own")}
    assert [read(answer["path"]) for answer in again] == files
    assert stored(sidecar) == before
    assert sidecar.client.stats()["disk"] == disk
    assert sidecar.ask("PUT", f"/v1/leases/{lease['id']}", {"lease_seconds": 5}).status == 200
    for name in "pinned", "leased", held.name:
        assert sidecar.ask("POST", f"/v1/models/{name}/evict").refusal == (409, "in_use")
    assert sidecar.ask("GET", "/readyz", port=ops).status == 200
    assert relay.requests == []
    assert sidecar.ask("POST", "/v1/verify").json["damaged"] == []
    assert not any(sidecar.client.refresh(name)["changed"] for name in before)
    assert sidecar.client.stats()["bytes_fetched"] == 0


def test_a_large_fetch_goes_on_where_it_was(release, today, serve, bucket, relay, background):
    files = {"large": content("large", 24 * MiB + 5), "done": content("done", MiB)}
    bucket.put({f"m/1/{name}": data for name, data in files.items()})
    sidecar = serve("--models", bucket.uri, env=release.env)
    relay.fault = lambda request: STALL if request.key == "m/1/large" else None
    background(sidecar.load, "m")
    until(lambda: sidecar.client.stats()["bytes_fetched"] >= 13 * MiB)
    until(lambda: any(not blob.stat().st_mode & 0o200 for blob in sidecar.cache.glob("blobs/*")))
    sidecar.stop()
    relay.fault = lambda request: None

    sidecar.env = today.env
    sidecar.start()

    until(lambda: sidecar.cached() == {"m"})
    assert read(sidecar.path("m")) == files
    assert sidecar.client.stats()["bytes_fetched"] <= 12 * MiB + 5
    until(sidecar.is_tidy)
