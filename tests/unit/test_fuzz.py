"""Whatever the parsers are given, they answer or raise an error of ours."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelshelf import ModelShelfError
from modelshelf_sidecar import formats
from modelshelf_sidecar.checksums import declared, pbtxt, sha256sums
from modelshelf_sidecar.config.options import GATEWAY_OPTIONS, OPTIONS
from modelshelf_sidecar.config.settings import load_settings
from modelshelf_sidecar.contract.addresses import parse_token
from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.sources.base import File
from modelshelf_sidecar.sources.s3 import checksums as s3_checksums
from modelshelf_sidecar.tools.simulate.replay import budgets_for_curve, replay
from modelshelf_sidecar.tools.simulate.trace import read_trace
from support.helpers import write
from support.sidecar import environment

seeded = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SHA, MD5 = "ab" * 32, "cd" * 16


def made_of(*words):
    """Text that is near enough to the real thing to get past a parser's first check."""
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=14).map("".join)


settings_text = made_of(
    *("s3://", "file://", "http://", "unix:", "localhost", "[::1]", *":/=~%.,-07hv"),
    *("99999", "1e9", "GiB", "ms"),
    *("2025-06-01", "T08:30", "+25:00", "latest", " ", "\0", "\ud800"),
)
names = st.text(st.characters(codec="utf-8"), min_size=1).map(str.strip).filter(bool)
json_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["w", "data_offsets", "weight_map", "__metadata__"]), inner
        )
    ),
)


@pytest.fixture(scope="module")
def texts():
    """Making a text costs far more than parsing it, so all the parsers of settings share these."""
    made = ["~\ud800"]  # YAML can spell this user's name, which no system can look up.

    @settings(seeded, max_examples=1200)
    @given(settings_text)
    def make(text):
        made.append(text)

    make()
    return made


@pytest.mark.xdist_group("texts")
@pytest.mark.parametrize("option", OPTIONS + GATEWAY_OPTIONS, ids=lambda option: option.key)
def test_each_setting(option, texts):
    for text in texts:
        print(ascii(text))  # A failure's output ends with its text.
        with suppress(ModelShelfError):
            assert option.parse([text] if option.repeated else text, Path()) is not None


@pytest.mark.xdist_group("texts")
@pytest.mark.parametrize("parse", [parse_name, parse_version, parse_token])
def test_names_versions_and_tokens(parse, texts):
    for text in texts:
        print(ascii(text))
        with suppress(ModelShelfError):
            assert parse(parse(text)) == parse(text)


@seeded
@given(made_of(*(f"\n{o.key}: " for o in OPTIONS), *"[]{}&*!|>'\"-?:,", "!!binary", "a", "\n  "))
def test_the_config_file(tmp_path, text):
    write(tmp_path, {"config.yaml": text})
    with suppress(ModelShelfError):
        assert load_settings({"config": str(tmp_path / "config.yaml"), "models": "m"}, {}).models


@seeded
@given(
    origin=st.sampled_from(["SHA256SUMS", "1/SHA256SUMS", "config.pbtxt"]),
    text=made_of(
        *(f"\n{SHA}  ", f"\n\\{SHA} *", "\nSHA256 (", f") = {SHA}", "1/", "w", "../", "/", "\\"),
        *('{key: "MD5:', f'" value: "{MD5}"}}', "\\377", "\\x", *"{}<>[]\"'#:"),
    ),
)
def test_files_of_checksums(tmp_path, origin, text):
    contents = declared.Contents({origin, "1/w"}, "1", write(tmp_path, {origin: text}).joinpath)
    with suppress(ModelShelfError):
        assert {claim.path for claim in declared.claims(contents)} <= {"1/w"}


@seeded
@given(names)
def test_any_name_comes_back_from_sha256sums(name):
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")

    assert list(sha256sums.parse(f"\\{SHA} *{escaped}\n")) == [(name, SHA)]


@seeded
@given(names)
def test_any_name_comes_back_from_config_pbtxt(name):
    octal = "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in name.encode())

    assert list(pbtxt.parse(f'p {{ key: "MD5:{octal}" value: "{MD5}" }}')) == [(name, MD5)]


@seeded
@given(
    name=st.sampled_from(["m.safetensors", "m.safetensors.index.json", "config.json"]),
    header=json_values.map(lambda value: json.dumps(value).encode()) | st.binary(),
    slack=st.sampled_from([0, 0, 0, 1, -1, 2**40]),
)
def test_the_headers_of_model_files(tmp_path, name, header, slack):
    length = max(len(header) + slack, 0).to_bytes(8, "little") * name.endswith("safetensors")
    try:
        formats.check_contents(write(tmp_path, {name: length + header}), {name})
    except ModelShelfError as error:
        assert name in str(error)  # noqa: PT017 (Most inputs raise, and some do not.)


@seeded
@given(
    tag=made_of(MD5, "-", "0", "2"),
    head=st.dictionaries(
        st.sampled_from(
            ["ChecksumCRC32", "ChecksumSHA256", "ChecksumType", "ServerSideEncryption"]
        ),
        made_of("NhCmhg==", "-", "2", "COMPOSITE", "FULL_OBJECT"),
    ),
    part=st.integers(0, 10),
)
def test_what_a_store_says_of_its_checksums(tag, head, part):
    checksum = s3_checksums.from_head(File("w", 10, tag), head, lambda: part)

    assert checksum is None or bytes.fromhex(checksum.digest)


@seeded
@given(made_of("time,model,bytes\n", "\n1,a,", "4", "000", "E+09", "GB", "nan", *',;."\t\r#-\0'))
def test_a_trace(tmp_path, text):
    with suppress(ModelShelfError):
        requests = read_trace(write(tmp_path, {"trace.csv": text}) / "trace.csv")
        assert replay(requests, max(budgets_for_curve(requests)), replicas=1)["too_large"] == 0


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.heavy
def test_schemathesis_gets_no_500_and_no_answer_outside_the_spec(sidecar, bucket, tmp_path):
    bucket.put({"m/1/w": "w", "0/1/w": "w"})
    command = [Path(sys.executable).with_name("schemathesis")]
    options = [
        *("run", f"{sidecar.url}/openapi.json", "--seed", "1", "--max-examples", "25"),
        *("--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"),
        *("--exclude-operation-id", "events"),  # It never ends.
        *("--phases", "coverage,fuzzing", "--generation-database", "none"),
    ]
    # Hypothesis keeps its tables of Unicode there, which take seconds to make.
    env = environment({"HYPOTHESIS_STORAGE_DIRECTORY": Path(".hypothesis").absolute()})
    # 502, 503 and 507 are answers of the contract.
    allowed = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 502, 503, 507]\n'
    for config in (allowed, f'{allowed}[parameters]\n"path.name" = "m"\n'):
        write(tmp_path, {"schemathesis.toml": config})
        done = subprocess.run(
            command + options, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert sidecar.client.stats()["hits"] > 0
