"""`modelshelf check`."""

import json

import pytest

from modelshelf_sidecar.catalog.selection import Selection
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.tools.check.place import diagnose
from support.helpers import MiB, safetensors, write
from support.relay import Answer
from support.sidecar import run

pytestmark = pytest.mark.also_on_minio

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
INDEX = json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}})


def report(address, depth=1):
    return diagnose(parse_location(str(address)), depth, None, Selection(), lambda _: (None, None))


@pytest.mark.xdist_group("torch")  # It asks transformers for the task.
def test_a_sound_repository(bucket, relay):
    config = '{"architectures": ["BertModel"]}'
    big = {"model.safetensors": safetensors(3 * MiB), "config.json": config}
    bucket.put({f"bert/{version}/{name}": big[name] for version in (1, 2) for name in big})
    bucket.put({"churn.onnx": "o", "bert/README.md": "r", "hollow/.keep": ""})
    checked = run("check", f"{bucket.uri}/")

    assert (checked.returncode, checked.stderr) == (0, "")
    assert [line.split() for line in checked.stdout.split("\n\n")[1].splitlines()] == [
        ["NAME", "LATEST", "VERSIONS", "FORMAT", "SIZE", "FILES"],
        ["bert", "2", "1,2", "transformers", "3.0", "MiB", "3"],
        ["churn", "1", "1", "onnx", "1", "B", "1"],
    ]
    for fact in (f"'models' in the bucket {bucket.name}", relay.url, "access key …tkey (env)"):
        assert fact in checked.stdout
    assert checked.stdout.endswith("nothing is off\n")
    assert {request.key.rpartition("/")[2] for request in relay.reads()} == {
        "config.json",
        "README.md",
    }


def test_what_is_off_in_a_repository(repository):
    flaws = {
        "dotted": ({"1.0/w": "w"}, "invalid_model", "folders like '1.0'"),
        "mixed": ({"1/w": "w", "1.1/w": "w"}, None, "folders like '1.1' are not versions"),
        "beside": ({"1/w": "w", "labels.txt": "l"}, None, "'labels.txt', which a rollback would"),
        "shard": ({"m-00001-of-00002.safetensors": safetensors()}, "invalid_model", "00002-of"),
        "index": (
            {"a.safetensors": safetensors(), "m.safetensors.index.json": INDEX},
            "invalid_model",
            "names 'b.safetensors', which is missing",
        ),
        "pointer": ({"1/w": "w", "2/pytorch_model.bin": POINTER}, "invalid_model", "git lfs pull"),
        "latest": ({"1/w": "w", "LATEST": "7"}, "invalid_model", "says '7', which is no version"),
        "held": ({"1/w": "w", "2/w": "w", "LATEST": "1"}, None, "holds it below version 2"),
        "bin": ({"pytorch_model-00001-of-00002.bin": "w"}, "invalid_model", "00002-of-00002.bin"),
        "deep": ({"1/export/saved_model.pb": "w"}, None, "move them up"),
        "files": ({"a.tar.gz": "a", "b.tar.gz": "b"}, None, "If each is a model"),
        "packed": ({"1/model.tar.gz": "w", "1/notes.txt": "n"}, None, "stays packed"),
        "team": ({"churn/1/model.onnx": "o"}, "invalid_model", "one level too high"),
    }
    repository.put(
        {f"{m}/{path}": data for m, (files, *_) in flaws.items() for path, data in files.items()}
    )
    checked = run("check", repository.uri, "--json", "--loader", "own:load")
    findings = json.loads(checked.stdout)["findings"]

    assert (checked.returncode, checked.stderr) == (5, "modelshelf: found 7 problems\n")
    assert [found["model"] for found in findings] == sorted(flaws)
    for found in findings:
        _, code, cause = flaws[found["model"]]
        assert (found["code"], cause in found["message"]) == (code, True), found


def test_addresses_at_the_wrong_level(repository):
    repository.put({f"team/{m}/{v}/model.onnx": "o" for m in ("4711", "4712") for v in (1, 2)})
    team = f"{repository.uri}/team"

    assert (
        f"give --models {team}, or --name-depth 2"
        in report(repository.uri)["findings"][0]["message"]
    )
    assert report(repository.uri, depth=2)["findings"] == []
    assert (report(team)["holds"], report(team)["findings"]) == ("a repository", [])
    assert (report(f"{team}/4711")["holds"], report(f"{team}/4711")["findings"]) == (
        "one model",
        [],
    )
    assert f"The model is {team}/4711," in report(f"{team}/4711/2")["findings"][0]["message"]
    assert "too low" in report(f"{team}/4711/2/model.onnx")["findings"][0]["message"]
    assert (
        f"Did you mean {team}?" in report(f"{repository.uri}/Teams/4711")["findings"][0]["message"]
    )


@pytest.mark.parametrize(("denied", "right"), [("list", "s3:ListBucket"), ("read", "s3:GetObject")])
def test_a_denial_names_the_right(bucket, relay, denied, right):
    bucket.put({"m/1/w": "w"})
    relay.fault = lambda r: Answer(403, "AccessDenied") if r.is_read == (denied == "read") else None
    checked = run("check", bucket.uri)

    assert (checked.returncode, right in checked.stdout, "identity" in checked.stdout) == (
        6,
        True,
        True,
    )


def test_a_wrong_region(bucket, relay):
    bucket.put({"m/1/w": "w"})
    moved = Answer(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-north-1"})
    relay.fault = lambda r: moved if "eu-north-1" not in f"{r.target}{r.headers}" else None
    checked = run("check", bucket.uri, env={"AWS_REGION": "us-west-2"})

    assert "the bucket is in eu-north-1, and the settings say us-west-2" in checked.stdout


def test_a_pattern_that_matches_nothing(tmp_path):
    model = write(tmp_path, {"1/model.onnx": "o", "1/tokenizer.json": "{}"})
    checked = run("check", model, "--include", "*.onnx", "--include", "tokenzier.json")

    assert checked.stdout.count("matches no path") == checked.stdout.count("'tokenzier.json'") == 1
