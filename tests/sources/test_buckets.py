"""Buckets as they really are."""

import gzip
from datetime import date, timedelta

import pytest

from modelshelf import InvalidModel, ModelNotFound
from support.helpers import MiB, content, read, safetensors
from support.relay import Answer
from support.sidecar import run

pytestmark = pytest.mark.also_on_minio


def test_a_sibling_whose_name_starts_the_same(sidecar, bucket):
    bucket.put({"m/w": "small", "m-large/w": "large", "m.v2/w": "other", "mm.onnx": "file"})

    assert read(sidecar.path("m")) == {"w": b"small"}
    assert sidecar.load("m-l").refusal == (404, "not_found")


def test_a_small_model_takes_one_listing_and_one_read_a_file(sidecar, bucket, relay):
    bucket.put({"m/1/a": "old", "m/2/a": "a", "m/2/b": "b", "other/w": "w"})

    sidecar.path("m")

    assert sorted(request.key for request in relay.requests) == ["", "m/2/a", "m/2/b"]
    assert all("If-Match" in request.headers for request in relay.reads())


def test_zero_byte_folder_keys(sidecar, bucket):
    folders = ["", "m/", "m/1/", "m/1/sub/", "m/2/", "m/1/sub_$folder$", "hollow/", "hollow/1/"]
    bucket.put(dict.fromkeys(folders, b""))
    bucket.put({"m/1/sub/w": "w", "m/1/__init__.py": b"", "m/3/.keep": b""})

    assert read(sidecar.path("m")) == {"sub/w": b"w", "__init__.py": b""}
    assert sidecar.load("m").json["version"] == 1
    assert sidecar.load("hollow").refusal == (404, "not_found")
    assert [model["name"] for model in sidecar.client.models(all=True)] == ["m"]


def test_more_than_a_thousand_keys(sidecar, bucket):
    files = {f"part/{i:04}": b"%d" % (i % 50) for i in range(1100)}
    bucket.put({f"m/1/{name}": data for name, data in files.items()})

    assert read(sidecar.path("m")) == files


def test_a_year_of_nightly_versions_of_which_one_is_fetched(sidecar, bucket, relay):
    days = [date(2025, 1, 1) + timedelta(n) for n in range(365)]
    bucket.put({f"m/{day}/{file}": f"{day}{file}" for day in days for file in "abc"})

    with sidecar.client.load("m") as lease:
        assert (lease.version, lease.path.name) == (20251231000000, "2025-12-31")

    assert sorted(r.key for r in relay.reads()) == [f"m/2025-12-31/{file}" for file in "abc"]
    assert len(relay.requests) == 3 + 3
    assert len(sidecar.status("m")["versions"]) == 365


def test_versions_compare_as_numbers(sidecar, bucket):
    folders = {"a": ["9", "10"], "b": ["01", "v2"], "c": ["2025-06-01", "2025-06-01T08:30:00"]}
    bucket.put({f"{name}/{v}/w": v for name, versions in folders.items() for v in versions})

    assert [sidecar.load(name).json["version"] for name in "abc"] == [10, 2, 20250601083000]
    assert {sidecar.path("b", version=v).name for v in (1, "1", "01", "V1")} == {"01"}
    assert sidecar.load("a", version=9).json["version"] == 9
    assert sidecar.load("a").json["version"] == 10
    with pytest.raises(ModelNotFound, match="no version 3: choose one of 9, 10"):
        sidecar.client.load("a", 3)


def test_files_beside_the_versions_come_along_and_folders_do_not(sidecar, bucket):
    bucket.put({"m/1/w": "1", "m/2/w": "2", "m/config.pbtxt": "c", "m/staging/w": "s"})
    bucket.put({"m/LATEST": "2"})

    assert read(sidecar.path("m").parent) == {"2/w": b"2", "config.pbtxt": b"c"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["1/w", "01/w"], "are each version 1"),
        (["1.0/w", "1.1/w", "README.md"], "folders like '1.0'"),
        (["config.pbtxt"], "but no version"),
        (["1/w", "2/w", "LATEST/w"], "make it a text file"),
    ],
)
def test_layouts_that_cannot_be_served_say_why(sidecar, bucket, keys, cause):
    bucket.put({f"m/{key}": "x" for key in keys})

    with pytest.raises(InvalidModel, match=cause):
        sidecar.client.load("m")
    assert cause in sidecar.client.models(all=True)[0]["last_error"]["message"]


def test_a_latest_file_as_people_save_it(sidecar, bucket):
    saved = ["1", "1\n", "\ufeff1\r\n", " v1 \n\n", '"1"', "001/"]
    for i, text in enumerate([*saved, "7"]):
        name = "latest" if i == 1 else "LATEST"
        bucket.put({f"m{i}/1/w": "1", f"m{i}/2/w": "2", f"m{i}/{name}": text.encode()})

    assert [sidecar.load(f"m{i}").json["version"] for i in range(6)] == [1] * 6
    assert "says '7', which is no version there" in sidecar.load("m6").message
    assert sidecar.load("m6", version=2).status == 200


def test_the_latest_is_the_highest_complete_version(sidecar, bucket):
    bucket.put({"m/1/model.safetensors": safetensors(), "m/3/saved_model.pb": "graph"})
    bucket.put({"m/2/model.safetensors": safetensors(99)[:-1]})

    assert sidecar.load("m").json["version"] == 1
    assert (
        "variables.data-00000-of-00001' is missing" in sidecar.status("m")["last_error"]["message"]
    )
    assert sidecar.load("m", version=2).refusal == (422, "invalid_model")
    assert sidecar.leftovers() == []


@pytest.mark.parametrize(
    "begun",
    [
        {"config.json": '{"architectures": ["Bert"], "model_type": "bert"}', "vocab.txt": "a"},
        {"variables/variables.data-00000-of-00001": "x"},
    ],
)
def test_an_upload_that_has_only_begun_is_not_the_latest(sidecar, bucket, begun):
    bucket.put({"m/1/config.json": "{}"} | {f"m/2/{name}": data for name, data in begun.items()})

    assert sidecar.load("m").json["version"] == 1


def test_a_flaw_in_every_version_costs_few_downloads(sidecar, bucket, relay):
    pointer = "version https://git-lfs.github.com/spec/v1\noid %d"
    bucket.put({f"m/{version}/model.safetensors": pointer % version for version in range(20)})

    assert ["Git LFS pointer" in sidecar.load("m").message for _ in range(2)] == [True, True]
    assert len(relay.reads()) == 3


def test_latest_overwritten_between_its_listing_and_its_read(sidecar, bucket, relay):
    bucket.put({"m/1/w": "1", "m/2/w": "2", "m/LATEST": "2"})
    relay.fault = lambda request: bucket.put({"m/LATEST": "1"}) if request.is_read else None

    assert sidecar.load("m").json["version"] == 1


def test_a_ready_file_gates_a_version(serve, bucket):
    bucket.put({"m/1/w": "1", "m/1/_SUCCESS": b"", "m/2/w": "2"})
    sidecar = serve("--models", bucket.uri, "--ready-file", "_SUCCESS")
    assert sidecar.load("m").json["version"] == 1

    bucket.put({"m/2/_SUCCESS": b""})

    assert sidecar.client.refresh("m")["version"] == 2


def test_a_model_that_is_one_file(serve, bucket):
    bucket.put({"churn.onnx": "onnx", "two.onnx": "a", "two.pt": "b", "deep/er/weights.bin": "bin"})
    sidecar = serve("--models", bucket.uri, "--model", f"named={bucket.uri}/deep/er/weights.bin")

    path = sidecar.path("churn")
    assert (path.name, path.read_text()) == ("churn.onnx", "onnx")
    assert sidecar.path("churn.onnx") == path
    assert sidecar.path("named").read_text() == "bin"
    assert "give the name with its suffix" in sidecar.load("two").message
    listed = [model["name"] for model in sidecar.client.models(all=True)]
    assert listed == ["churn", "deep", "named", "two.onnx", "two.pt"]
    bucket.put({"hollow.onnx": b""})
    assert "is an empty file" in sidecar.load("hollow").message


def test_names_of_two_parts(serve, bucket):
    bucket.put({"acme/churn/1/w": "a", "zeta/churn/1/w": "z", "zeta/rank.onnx": "r", "x.onnx": "x"})
    sidecar = serve("--models", bucket.uri, "--name-depth", 2)

    assert read(sidecar.client.load("zeta/churn").path) == {"w": b"z"}
    assert "--name-depth" in sidecar.load("acme").message
    listed = [model["name"] for model in sidecar.client.models(all=True)]
    assert listed == ["acme/churn", "zeta/churn", "zeta/rank"]


def test_awkward_characters_stay_what_they_are(sidecar, bucket):
    name, files = "é {a}+b%2F#?&<i>", {"a+b c%20.txt": b"1", "模型/w&=?#": b"2"}
    bucket.put({f"{name}/{file}": data for file, data in files.items()})

    with sidecar.client.load(name) as lease:
        assert (lease.name, read(lease.path)) == (name, files)


def test_multipart_and_encoded_objects_arrive_as_stored(s3, sidecar, bucket, tmp_path):
    (tmp_path / "big").write_bytes(content("big", 9 * MiB))
    s3.client.upload_file(tmp_path / "big", bucket.name, "models/m/big")
    bucket.put({"m/vocab": (packed := gzip.compress(b"word" * 999))}, ContentEncoding="gzip")

    assert read(sidecar.path("m")) == {"big": content("big", 9 * MiB), "vocab": packed}


@pytest.mark.parametrize("missing", ["s3://{bucket}/modles", "s3://no-such-bucket/models"])
def test_a_prefix_that_does_not_exist_is_never_an_empty_success(serve, bucket, missing):
    bucket.put({"m/w": "w"})
    uri = missing.format(bucket=bucket.name)
    alone, mixed = serve("--models", uri), serve("--models", uri, "--model", f"named={uri}/m")

    for reply in alone.load("m"), mixed.load("named"), alone.ask("GET", "/v1/models?all=true"):
        assert reply.refusal == (404, "not_found")
        assert uri in reply.message
    assert uri in mixed.ask("GET", "/v1/models?all=true").json["notice"]
    assert "cannot serve 'm'" in alone.log


def test_not_found_is_remembered_until_a_refresh(sidecar, bucket, relay):
    bucket.put({"other/w": "w"})
    assert sidecar.load("m").status == 404
    relay.requests.clear()
    bucket.put({"m/w": "w"})

    assert (sidecar.load("m").status, relay.requests) == (404, [])
    sidecar.client.refresh("m")
    assert sidecar.load("m").status == 200


@pytest.mark.parametrize("key", ["1/../../../../../escaped", "1//etc/x", "1/./w", "1/" + "x" * 256])
def test_a_key_that_would_leave_the_cache_is_refused(sidecar, relay, tmp_path, key):
    # Injected, since MinIO will not store such keys as AWS does.
    listing = (
        "<ListBucketResult><IsTruncated>false</IsTruncated><Contents>"
        f"<Key>models/m/{key}</Key><Size>1</Size><ETag>e</ETag></Contents></ListBucketResult>"
    )
    relay.fault = lambda request: Answer(200, body=listing.encode())

    assert "cannot be a file in the cache" in sidecar.load("m").message
    assert (relay.reads(), sidecar.leftovers(), list(tmp_path.rglob("escaped"))) == ([], [], [])


@pytest.mark.moto_only
def test_a_key_that_is_both_file_and_folder(sidecar, bucket):
    bucket.put({"marker/a": b"", "marker/a/w": "w", "clash/a": "data", "clash/a/w": "w"})

    assert read(sidecar.path("marker")) == {"a/w": b"w"}
    assert "lies below a key that is a file" in sidecar.load("clash").message


def test_a_name_that_would_leave_the_repository_is_refused(sidecar, relay):
    for name in [
        "%2E%2E",
        "..%2Fsecret",
        "%2Fetc",
        "a%2F..%2Fb",
        ".hidden",
        "a%00",
        "a%0Ab",
        "a" * 256,
    ]:
        assert sidecar.ask("POST", f"/v1/models/{name}/load").refusal == (400, "bad_request"), name
    assert relay.requests == []


@pytest.mark.parametrize(
    "keys", [["1/model.onnx", "2/model.onnx"], ["config.json", "model.safetensors"], ["model.pt"]]
)
def test_a_repository_that_is_one_model_says_how_to_name_it(sidecar, bucket, keys):
    bucket.put(dict.fromkeys(keys, "x"))
    advice = f"--model NAME={bucket.uri}"

    assert advice in sidecar.load("sentiment").message
    assert advice in run("ls", "--all", "--sidecar", sidecar.url).stderr


def test_listings_come_in_pages(sidecar, bucket):
    names = ["m", "m-large", "m.v2", "m0", "z"]
    bucket.put({f"{name}/w": name for name in names})
    pages, after = [], ""
    while after is not None:
        page = sidecar.ask("GET", f"/v1/models?all=true&limit=2&after={after}").json
        pages.append([model["name"] for model in page["models"]])
        after = page["next"]

    assert pages == [names[:2], names[2:4], names[4:]]
    assert sidecar.client.models() == []


@pytest.mark.outside
def test_more_than_a_thousand_models(sidecar, bucket):
    names = [f"customer-{i:04}" for i in range(1050)]
    bucket.put({f"{name}/1/model.onnx": name for name in names})

    assert [model["name"] for model in sidecar.client.models(all=True)] == names
