"""Addresses, sizes and versions as people type them."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelshelf import BadRequest, Predictor
from modelshelf_sidecar.contract.addresses import parse_address
from modelshelf_sidecar.contract.locations import BucketLocation, LocalLocation, parse_location
from modelshelf_sidecar.contract.names import parse_name, parse_version, version_number
from modelshelf_sidecar.contract.sizes import format_size, parse_size
from support.sidecar import run


@pytest.mark.parametrize(
    ("address", "location"),
    [
        ("s3://b", BucketLocation("s3", "b")),
        (" S3://b//p/q/\r\n", BucketLocation("s3", "b", "p/q")),
        ("s3://my.bucket/a b/c:d", BucketLocation("s3", "my.bucket", "a b/c:d")),
        (
            "s3://host:9000/bucket/prefix",
            BucketLocation("s3", "bucket", "prefix", "http://host:9000"),
        ),
        ("s3://https://host:9000/bucket", BucketLocation("s3", "bucket", "", "https://host:9000")),
        ("s3://https://host/bucket/p", BucketLocation("s3", "bucket", "p", "https://host")),
        ("s3://[::1]:9000/bucket", BucketLocation("s3", "bucket", "", "http://[::1]:9000")),
        ("file:///a%20b/", LocalLocation(Path("/a b"))),
        ("FILE://localhost/a", LocalLocation(Path("/a"))),
        ("file:/a", LocalLocation(Path("/a"))),
        ("models/", LocalLocation(Path("/base/models"))),
        ("s3/models", LocalLocation(Path("/base/s3/models"))),
        ("run:1", LocalLocation(Path("/base/run:1"))),
        ("~/m", LocalLocation(Path.home() / "m")),
    ],
)
def test_locations(address, location):
    assert parse_location(address, Path("/base")) == location
    assert parse_location(str(location)) == location


@pytest.mark.parametrize(
    "address",
    [
        *("s3:/b", "s4://b", "s3:b", "s3//b", "s3;//b", "s3:\\\\b", "s3://", "s3:///b", "://b", ""),
        *(
            "s3://host:9000",
            "gs:/b",
            "https:/b/m",
            "hf://m",
            "az://",
            "file://relative/m",
            Path("s3://b/models"),
        ),
        *("s3://key:secret@b/m", "s3://b/m?X-Amz-Signature=secret"),
    ],
)
def test_an_unknown_or_mistyped_scheme_is_never_a_folder(address):
    with pytest.raises(BadRequest, match="file:///path, s3://bucket/prefix") as refused:
        Predictor(models=address)
    assert "secret" not in str(refused.value)


def test_serve_names_the_known_schemes(tmp_path):
    refused = run("serve", "--models", "s3:/b", "--cache-dir", tmp_path / "cache")

    assert (refused.returncode, list(tmp_path.iterdir())) == (2, [])
    assert refused.stderr.startswith("modelshelf: --models: 's3:/b' is not a known kind of address")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 20 << 30) for text in ("20GiB", "20Gi", " 20 gib ")],
        *[(text, 20 * 10**9) for text in ("20GB", "20G", "20gb", 20 * 10**9, 20e9)],
        ("1.5MiB", 1572864),
        ("512 B", 512),
        ("80%", 800),
    ],
)
def test_sizes(text, size):
    assert parse_size(text).bytes_of(1000) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "1,5GB", "20 gigs", "101%", "nan", True, None])
def test_what_is_no_size(text):
    with pytest.raises(BadRequest, match="20GiB"):
        parse_size(text)


def test_sizes_are_shown_in_binary_units():
    assert list(map(format_size, (0, 1023, 1536, 20 << 30))) == [
        "0 B",
        "1023 B",
        "1.5 KiB",
        "20.0 GiB",
    ]


@pytest.mark.parametrize(
    ("number", "folders"),
    [
        (7, ["7", "007", "v7", "V07"]),
        (0, ["0"]),
        (20250601, ["20250601"]),
        (20250601000000, ["2025-06-01", "v2025-06-01", "2025-06-01T00:00"]),
        (20250601083015, ["2025-06-01T08:30:15", "2025-06-01_08-30-15", "20250601T083015Z"]),
        (20250601083015, ["2025-06-01 08:30:15.25", "2025-06-01T10:30:15+02:00"]),
        (None, ["1.0", "latest", "-1", "1_Pooling", "2025-13-01", "٧", "7\n", "9" * 19, ""]),  # noqa: RUF001
    ],
)
def test_versions(number, folders):
    assert [version_number(folder) for folder in folders] == [number] * len(folders)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("localhost:80", "http://localhost:80"),
        ("HTTP://127.0.0.1:8077/", "http://127.0.0.1:8077"),
        ("[::1]:1", "http://[::1]:1"),
        (":1", "http://0.0.0.0:1"),
        ("unix:/run/s", "unix:/run/s"),
        ("unix:///run/s", "unix:/run/s"),
    ],
)
def test_addresses(text, shown):
    assert str(parse_address(text)) == shown


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.sampled_from(["", "s3://", "file://", "unix:", "2025-06-01T", "1"]), st.text(max_size=20))
def test_any_text_is_read_or_refused_in_one_line(start, rest):
    for parse in parse_location, parse_address, parse_name, parse_version, parse_size:
        try:
            assert parse(start + rest) == parse(start + rest)
        except BadRequest as refusal:
            message = str(refusal)
        else:
            continue
        assert message.isprintable()
