"""Cache folders that earlier releases wrote open whole.

To add this release's: `PYTHONPATH=tests python tests/sidecar/test_upgrade.py NAME`.
A folder in fixtures/ never changes.
"""

import hashlib
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.archives import Link, tar
from support.helpers import allocated, read, until
from support.relay import Relay
from support.s3 import S3Server, isolate_environment
from support.sidecar import Sidecar

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {
    "pinned/config.pbtxt": b'name: "pinned"',
    "pinned/1/base": b"shared",
    "pinned/1/head": b"one",
    "pinned/2/base": b"shared",
    "pinned/2/head": b"two",
    "pinned/2/sub/empty": b"",
    "pinned/LATEST": b"1",
    "leased/w": b"leased",
    "leased/SHA256SUMS": f"{hashlib.sha256(b'leased').hexdigest()}  w".encode(),
    "churn.onnx": b"onnx",
}
# Only in the folders that have it, from the releases that could unpack.
PACKED = {"packed/1/model.tar": tar({"m/w": b"packed", "m/again": Link("w")}, "w")}
FLAGS = "--models", "s3://127.0.0.1:9/fixture/models", "--disk-budget", "1MiB"


def through(relay):
    """The endpoint is part of a model's identity, so a proxy gives the server a lasting address."""
    return {"HTTP_PROXY": relay.url, "NO_PROXY": None, "no_proxy": None}


@pytest.mark.parametrize("fixture", sorted(path.name for path in FIXTURES.iterdir()))
@pytest.mark.not_forked
def test_it_opens_whole(s3, relay, serve, tmp_path, fixture):
    cache = shutil.copytree(FIXTURES / fixture, tmp_path / "cache")
    [lease] = cache.glob("holds/lease.*")
    lease.rename(lease.with_suffix(".9999999999999"))  # as if it had been renewed ever since

    sidecar = serve(*FLAGS, cache=cache, env=through(relay))

    assert read(sidecar.path("pinned")) == {"base": b"shared", "head": b"one"}
    assert read(sidecar.path("pinned", version=2))["sub/empty"] == b""
    assert (sidecar.path("pinned").parent / "config.pbtxt").exists()
    assert read(sidecar.path("leased"))["w"] == b"leased"
    assert sidecar.path("churn").read_bytes() == b"onnx"
    has_packed = any(b'"unpacked"' in record.read_bytes() for record in cache.rglob("record.json"))
    if has_packed:
        assert read(sidecar.path("packed")) == {"w": b"packed", "again": b"packed"}
        assert sidecar.checked("packed") == {("1/model.tar", "ETag", "md5")}
    held = {
        m["name"]: {h for s in m["snapshots"] for h in s["held_by"]}
        for m in sidecar.client.models()
    }
    idle = {name: set() for name in ("churn", "packed")[: 1 + has_packed]}
    assert held == {"pinned": {"pin"}, "leased": {lease.name.split(".")[1]}, **idle}
    verified = sidecar.ask("POST", "/v1/verify").json
    counts = {"snapshots": 4 + has_packed, "files": 10 + 2 * has_packed}
    assert verified == counts | {"unchecked": 0, "damaged": []}
    assert relay.requests == []
    assert allocated(cache) <= sidecar.client.stats()["disk"]["used"]

    s3.bucket("fixture").put(FILES | PACKED)
    assert [sidecar.client.refresh(name)["changed"] for name in held] == [False] * len(held)
    assert sidecar.client.stats()["bytes_fetched"] == 0

    sidecar.path("churn").unlink()
    assert len(sidecar.ask("POST", "/v1/verify").json["damaged"]) == 1
    assert sidecar.path("churn").read_bytes() == b"onnx"


def write_fixture(name, stack):
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    isolate_environment()
    s3 = S3Server(scratch).start()
    stack.callback(s3.stop)
    s3.bucket("fixture").put(FILES | PACKED)
    sidecar = Sidecar(FLAGS, scratch / "cache", through(Relay(s3.port))).start()
    stack.callback(sidecar.kill)
    sidecar.client.pin("pinned")
    sidecar.path("pinned", version=2)
    sidecar.path("leased", lease_seconds=3600)
    sidecar.path("churn")
    sidecar.path("packed")
    until(
        lambda: not any(s.get("checking") for m in sidecar.client.models() for s in m["snapshots"])
    )
    sidecar.stop()
    shutil.copytree(sidecar.cache, FIXTURES / name, copy_function=shutil.copyfile)


if __name__ == "__main__":
    with ExitStack() as cleanup:
        write_fixture(sys.argv[1], cleanup)
