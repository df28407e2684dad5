"""One contract, over every kind of source."""

import json
from contextlib import closing
from dataclasses import dataclass

import pytest

from modelshelf_sidecar.catalog.names import find_at
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.sources.base import Changed
from support.archives import tar
from support.clouds import Container, GcsBucket
from support.helpers import Folder, MiB, content, read, until
from support.relay import CUT, FLIP, Answer, Relay
from support.sidecar import run

pytestmark = pytest.mark.also_on_minio

WEIGHTS = content("weights", 5 * MiB)
ON_S3, OUTSIDE = pytest.mark.on_s3, pytest.mark.outside
BUCKETS = [pytest.param("s3", marks=ON_S3), "gcs", pytest.param("azure", marks=OUTSIDE)]
REMOTE = [*BUCKETS, "hub", pytest.param("web", marks=ON_S3)]


@dataclass
class Place:
    kind: str
    store: object
    relay: Relay | None

    def publish(self, data, name="model.onnx"):
        """Returns the address of a model that is this one file."""
        self.store.put({name if self.kind == "hub" else f"m/{name}": data})
        if self.kind == "web":
            return self.store.signed_url(f"m/{name}", self.relay.url)
        return self.store.uri if self.kind == "hub" else f"{self.store.uri}/m"

    def on_reads(self, fault):
        """For the reads of a fetch, and not for a look at the first bytes."""
        self.relay.fault = lambda r: fault(r) if _is_fetch(r) else None


def _is_fetch(request):
    is_whole_from_the_hub = "/resolve/" in request.target
    return is_whole_from_the_hub or request.headers.get("Range", "bytes=0-63") != "bytes=0-63"


@pytest.fixture
def place(request, tmp_path):
    kind, fixture = request.param, request.getfixturevalue
    if kind == "local":
        return Place(kind, Folder(tmp_path / "models"), None)
    if kind == "gcs":
        return Place(kind, GcsBucket(fixture("gcs")), fixture("gcs_relay"))
    if kind == "azure":
        return Place(
            kind, Container(f"http://127.0.0.1:{fixture('azurite').port}"), fixture("azure_relay")
        )
    if kind == "hub":
        fixture("hub").storage_url = f"{fixture('hub_relay').url}/stored"
        return Place(kind, fixture("hub"), fixture("hub_relay"))
    return Place(kind, fixture("bucket"), fixture("relay"))


def over(*kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


def weights_of(sidecar):
    path = sidecar.path("m")
    return (path if path.is_file() else path / "model.onnx").read_bytes()


def listed(address):
    return next(find_at(open_source(parse_location(address))).candidates(None))


@over("local", *REMOTE)
def test_a_source_lists_and_reads_ranges(place):
    revision = listed(place.publish(WEIGHTS))
    [file] = revision.files

    assert (file.path, file.size) == ("model.onnx", len(WEIGHTS))
    for start, end in (0, 1), (MiB, 3 * MiB + 1), (len(WEIGHTS) - 9, len(WEIGHTS)):
        assert b"".join(map(bytes, revision.root.read(file, start, end))) == WEIGHTS[start:end]


@over(*REMOTE)
def test_a_read_gives_what_was_listed_or_fails(place):
    address = place.publish(b"old" * 1000)
    old = listed(address)
    place.publish(b"new" * 1000)

    assert listed(address).digest != old.digest
    with closing(old.root.read(old.files[0], 0, 3)) as pieces:
        if place.kind == "hub":  # It keeps the old commit.
            assert bytes(next(pieces)) == b"old"
        else:
            with pytest.raises(Changed):
                next(pieces)


@over(*REMOTE)
def test_a_model_comes_through_faults_and_outlasts_an_outage(place, serve):
    sidecar = serve("--model", f"m={place.publish(WEIGHTS)}", "--refresh-interval", "0")
    faults = [CUT, Answer(503), Answer(429), Answer(500)]
    place.on_reads(lambda _: faults.pop() if faults else None)

    assert (weights_of(sidecar), faults) == (WEIGHTS, [])
    sidecar.checked("m")
    asked = len(place.relay.requests)
    assert sidecar.load("m").json["hit"]
    assert len(place.relay.requests) == asked

    place.relay.fault = lambda _: Answer(403)
    sidecar.restart()
    assert sidecar.ask("POST", "/v1/models/m/refresh").refusal == (502, "upstream_denied")
    assert weights_of(sidecar) == WEIGHTS

    place.relay.fault = lambda _: None
    assert not sidecar.client.refresh("m")["changed"]
    place.publish(WEIGHTS[::-1])
    assert sidecar.client.refresh("m")["changed"]
    assert weights_of(sidecar) == WEIGHTS[::-1]
    assert "Signature" not in sidecar.log + json.dumps(sidecar.status("m"))


@over(*REMOTE)
def test_an_overwrite_during_a_fetch_tears_nothing(place, serve, background):
    sidecar = serve("--model", f"m={place.publish(WEIGHTS)}")
    gate = place.relay.gate(lambda r: r.start > 0)
    loading = background(weights_of, sidecar)
    gate.wait()
    place.publish(WEIGHTS[::-1])
    gate.open()

    assert loading.result() in (WEIGHTS, WEIGHTS[::-1])
    until(sidecar.is_tidy)


@over(*BUCKETS, "hub")
def test_a_changed_byte_is_caught_by_the_stores_checksum(place, serve):
    sidecar = serve("--model", f"m={place.publish(content(1, 900))}")
    flips = [FLIP]
    place.on_reads(lambda _: flips.pop() if flips else None)
    sidecar.load("m")
    until(lambda: "'model.onnx' differs from its" in sidecar.log)  # It may be healed already.

    sidecar.client.refresh("m")
    assert weights_of(sidecar) == content(1, 900)
    until(lambda: len(sidecar.status("m")["snapshots"]) == 1)
    assert {file for file, _, _ in sidecar.checked("m")} == {"model.onnx"}


@over("local", *REMOTE)
def test_an_archive_is_unpacked_and_check_describes_it(place, serve):
    files = {"config.json": b"{}", "sub/w": content(1, 3 * MiB)}
    address = place.publish(tar({f"wrapper/{name}": files[name] for name in files}), "model.tar.gz")
    sidecar = serve("--model", f"m={address}")

    assert read(sidecar.path("m")) == files
    report = json.loads(run("check", address, "--json").stdout)
    assert report["findings"] == []
    assert [version["format"] for version in report["models"][0]["versions"]] == ["archive"]
    assert report["identity"]


@over("local", *BUCKETS)
def test_a_repository(place, serve):
    odd = {"a b+c%20&d#?.txt": b"1", "ü/日本": b"2", "empty": b""}
    place.store.put({f"m/10/{name}": data for name, data in odd.items()})
    place.store.put({"m/9/w": b"9", "m-large/1/w": b"l", "one.onnx": b"o", "gone/1/w": b"g"})
    sidecar = serve("--models", place.store.uri)

    assert read(sidecar.path("m")) == odd
    assert sidecar.path("one").read_bytes() == b"o"
    assert [model["name"] for model in sidecar.client.models(all=True)] == [
        "gone",
        "m",
        "m-large",
        "one",
    ]
    assert sidecar.load("none").refusal == (404, "not_found")

    place.store.put({"m/LATEST": b"9\n"})
    assert sidecar.client.refresh("m")["version"] == 9
    sidecar.path("gone")
    place.store.delete("gone/1/w")
    assert sidecar.ask("POST", "/v1/models/gone/refresh").refusal == (404, "not_found")
    assert "gone" not in sidecar.cached()


@over(*BUCKETS)
def test_a_missing_bucket_is_no_deletion(place, serve):
    place.publish(b"w")
    sidecar, once = serve("--models", place.store.uri), [Answer(404, "NoSuchBucket")]
    sidecar.path("m")
    place.relay.fault = lambda _: once.pop() if once else None
    assert sidecar.ask("POST", "/v1/models/m/refresh").refusal == (502, "upstream_unavailable")

    refused = run("check", place.store.uri.replace("test-", "none-"))

    assert refused.returncode == 3
    assert "and that the bucket" in refused.stdout


@pytest.mark.outside
def test_one_sidecar_over_five_kinds_of_source(
    serve, bucket, azurite, azure_relay, secure_site, tmp_path
):
    container, local = Container(f"http://127.0.0.1:{azurite.port}"), Folder(tmp_path / "models")
    for store in (bucket, container, local):
        store.put({"m/1/model.onnx": content(store.uri, 12 * MiB)})
    secure_site.data = tar({"model.onnx": content("web", 12 * MiB)})
    sources = {
        "s3": f"{bucket.uri}/m",
        "azure": f"{container.uri}/m",
        "https": f"{secure_site.url}/model.tar.gz",
        "local": local.uri / "m",
        "hub": "hf://timm/resnet18.a1_in1k",  # 45 MiB
    }
    sidecar = serve(*(f"--model={n}={uri}" for n, uri in sources.items()), "--disk-budget", "64MiB")

    for name in sources:
        assert any(sidecar.path(name).glob("model.*"))
        assert sidecar.allocated() <= 64 * MiB
    assert sidecar.cached() == {"https", "hub"}
    assert sidecar.status("local")["state"] == "local"
