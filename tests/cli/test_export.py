"""`modelshelf pull SOURCE --to DIR`."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from support.archives import Program, tar
from support.helpers import MiB, content, read, write
from support.kubernetes import DEPLOY
from support.relay import FLIP
from support.sidecar import COMMAND, environment, run

pytestmark = pytest.mark.also_on_minio

FILES = {
    "config.pbtxt": b"c",
    "2/w": content(1, 3 * MiB),
    "2/twin": content(1, 3 * MiB),
    "2/e": b"",
}


def test_a_plain_copy_of_the_latest(repository, tmp_path):
    repository.put({f"m/{name}": data for name, data in (FILES | {"1/w": b"old"}).items()})
    to = write(tmp_path / "to", {"mine": b"kept"})

    for _ in range(2):  # as when an init container runs again
        pulled = run("pull", f"{repository.uri}/m", "--to", to)
        assert (pulled.returncode, pulled.stdout, pulled.stderr) == (0, f"{to}/2\n", "")
        assert read(to) == FILES | {"mine": b"kept"}
    assert {path.name for path in to.iterdir()} == {"2", "config.pbtxt", "mine"}
    statuses = [(to / name).lstat() for name in FILES]
    assert {(status.st_mode, status.st_nlink) for status in statuses} == {(0o100644, 1)}

    repository.put({"m/LATEST": b"1"})
    assert "is a higher version than 1" in run("pull", f"{repository.uri}/m", "--to", to).stderr
    repository.delete("m/LATEST")
    write(to, {"2/w": b"edited"})
    refused = run("pull", f"{repository.uri}/m", "--to", to)
    assert (refused.returncode, f"{to}/2/w exists, and differs" in refused.stderr) == (2, True)
    assert read(to) == FILES | {"mine": b"kept", "2/w": b"edited"}


def test_what_fails_leaves_nothing(bucket, relay, tmp_path):
    bucket.put({"m/w": content(1)})
    flips = [FLIP]
    relay.fault = lambda request: flips.pop() if flips and request.is_read else None

    for name, code in (("m", 5), ("none", 3)):
        assert run("pull", f"{bucket.uri}/{name}", "--to", tmp_path / "to").returncode == code
        assert list((tmp_path / "to").iterdir()) == []
    assert run("pull", tmp_path, "--to", tmp_path / "to").returncode == 2


def test_as_kserves_storage_initializer(bucket, tmp_path):
    """With the example's command, and the two arguments that KServe adds."""
    manifest = yaml.safe_load((DEPLOY / "examples/kserve-storage-container.yaml").read_text())
    bucket.put({"m/model.tar.gz": tar({"model.joblib": b"j", "run": Program(b"r"), "log": b"l"})})
    command = [
        *manifest["spec"]["container"]["command"],
        f"{bucket.uri}/m",
        tmp_path / "mnt models",
    ]
    subprocess.run(command, env=environment({"PATH": f"{Path(COMMAND).parent}:/bin"}), check=True)

    assert read(tmp_path / "mnt models") == {"model.joblib": b"j", "run": b"r", "log": b"l"}
    assert (tmp_path / "mnt models/run").stat().st_mode & 0o777 == 0o755
    pulled = run(
        "pull", f"{bucket.uri}/m", "--to", tmp_path / "few", "--include", "*.joblib", "--json"
    )
    assert (json.loads(pulled.stdout)["bytes"], read(tmp_path / "few")) == (
        1,
        {"model.joblib": b"j"},
    )
