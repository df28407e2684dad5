"""What is particular to GCS and to Azure."""

import base64
import gzip
import json
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import pytest
import trustme

from modelshelf_sidecar.contract.errors import UpstreamDenied, UpstreamError
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.sources.base import File
from support.clouds import ACCOUNT, ACCOUNT_KEY, Azurite, Container, GcsBucket, connection_string
from support.helpers import MiB, content, read, write
from support.relay import FLIP, Answer
from support.sidecar import run


def test_gcs_is_listed_page_by_page(gcs, gcs_relay, serve):
    bucket, files = GcsBucket(gcs), {f"part{i}": b"%d" % i for i in range(7)}
    bucket.put({f"m/1/{name}": data for name, data in files.items()})
    bucket.put({f"n{i}/w": b"w" for i in range(4)})
    gcs_relay.page_size = 2
    sidecar = serve("--models", bucket.uri)

    assert read(sidecar.path("m")) == files
    assert len(sidecar.client.models(all=True)) == 5
    assert sidecar.checked("m") == {(f"1/{name}", "GCS checksum", "crc32c") for name in files}


def test_what_gcs_keeps_as_gzip_comes_inflated(gcs, gcs_relay, serve):
    bucket, vocabulary = GcsBucket(gcs), b"word\n" * MiB
    bucket.put(
        {"m/1/vocab.txt": gzip.compress(vocabulary), "m/LATEST": gzip.compress(b"1")}, "gzip"
    )
    bucket.put({"m/1/w": b"w", "m/2/w": b"w"})
    sidecar = serve("--models", bucket.uri)

    assert read(sidecar.path("m")) == {"vocab.txt": vocabulary, "w": b"w"}
    [asked] = [r for r in gcs_relay.requests if "vocab" in r.target and "alt" in r.query]
    assert (asked.headers["Accept-Encoding"], "Range" in asked.headers) == ("gzip", False)
    assert sidecar.restart().load("m").json["hit"]
    assert sidecar.ask("POST", "/v1/verify").json["damaged"] == []


def test_a_gcs_object_under_a_customers_key_is_checked_too(gcs, gcs_relay, serve, tmp_path):
    (bucket := GcsBucket(gcs)).put({"m/w": b"weights"})
    gcs_relay.has_customer_key = True
    sidecar = serve("--models", bucket.uri)
    sidecar.path("m")
    assert sidecar.checked("m") == {("w", "GCS checksum", "crc32c")}

    gcs_relay.fault = lambda request: FLIP if "alt" in request.query else None
    pulled = run("pull", f"{bucket.uri}/m", "--to", tmp_path / "copy")

    assert (pulled.returncode, "differs from its GCS checksum" in pulled.stderr) == (5, True)


def test_gcs_is_quoted_when_it_refuses(gcs, gcs_relay):
    (bucket := GcsBucket(gcs)).put({"m/w": b"w"})
    source = open_source(parse_location(f"{bucket.uri}/m"))
    [file] = source.walk()

    gcs_relay.fault = lambda _: Answer(403, body=b"Permission denied on Cloud KMS key.")
    with pytest.raises(UpstreamDenied, match=r"403 \(Permission denied on Cloud KMS key\)"):
        source.read_start(file, 1)
    gcs_relay.fault = lambda _: Answer(400, body=b'{"error": {"message": "No user project."}}')
    with pytest.raises(UpstreamError, match=r"400 \(No user project\).* billing project"):
        list(source.walk())


def test_a_service_account_signs_in_to_gcs(gcs, gcs_relay, serve, site, tmp_path):
    """The token comes from a stand-in, and the relay demands it."""
    (bucket := GcsBucket(gcs)).put({"m/w": b"w"})
    site.data = b'{"access_token": "secret-token", "expires_in": 3600}'
    account = {
        "type": "service_account",
        "client_email": "reader@project.example",
        "private_key": trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode(),
        "token_uri": site.url,
    }
    key_file = write(tmp_path, {"key.json": json.dumps(account)}) / "key.json"
    env = {"GOOGLE_APPLICATION_CREDENTIALS": key_file}
    gcs_relay.fault = lambda r: None if "Bearer secret-token" in r.headers.values() else Answer(401)

    assert read((sidecar := serve("--models", bucket.uri, env=env)).path("m")) == {"w": b"w"}
    assert len(site.requests) == 1
    usual, gcs_relay.fault = gcs_relay.fault, lambda _: Answer(403)
    assert {sidecar.load(f"denied{n}").status for n in range(4)} == {502}
    assert len(site.requests) == 2  # Only the first denial has it sign in again.
    gcs_relay.fault = usual
    assert "the service account reader@project.example" in run("check", bucket.uri, env=env).stdout
    assert "no Google credentials were found" in run("check", bucket.uri).stdout
    key_file.write_text("{")
    assert "check GOOGLE_APPLICATION_CREDENTIALS" in run("check", bucket.uri, env=env).stdout


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("gs", "google", "gcs"), ("az", "azure", "azure")]
)
def test_a_missing_extra_is_named(scheme, package, extra, tmp_path):
    write(tmp_path, {"sitecustomize.py": f"import sys; sys.modules['{package}'] = None"})
    refused = run("check", f"{scheme}://b", env={"PYTHONPATH": f"{tmp_path}:{':'.join(sys.path)}"})

    assert (refused.returncode, f"pip install 'modelshelf[{extra}]'" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("connection", "cause"), [(None, "set AZURE_STORAGE_ACCOUNT"), ("secret", "are not valid")]
)
def test_azure_needs_an_account(connection, cause):
    refused = run("check", "az://c", env={"AZURE_STORAGE_CONNECTION_STRING": connection})

    assert (refused.returncode, cause in refused.stderr) == (2, True)
    assert "secret" not in refused.stderr


def test_azure_is_read_with_a_signature_of_the_version_that_it_is_listed_with(site, monkeypatch):
    """The library signs the same, once it is made to think that this version is its newest."""
    from azure.storage.blob import _shared_access_signature as library

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(site.url))
    site.data, site.has_etag = b"w", False
    open_source(parse_location("az://signed/m")).read_start(File("w", 1, "etag "), 1)
    sent = site.requests[0].query
    monkeypatch.setattr(library, "X_MS_VERSION", site.requests[0].headers["x-ms-version"])
    theirs = library.generate_container_sas(
        ACCOUNT, "signed", ACCOUNT_KEY, permission="r", start=sent["st"], expiry=sent["se"]
    )

    assert (sent["sv"], sent) == ("2021-08-06", dict(parse_qsl(theirs)))


@pytest.fixture
def container(azurite, azure_relay):
    return Container(f"http://127.0.0.1:{azurite.port}")


@pytest.mark.outside
def test_azures_directory_blobs_are_no_files(container, serve):
    container.put(
        {"m": b"", "m/1": b"", "m/2": b"", "hollow": b""}, metadata={"hdi_isfolder": "true"}
    )
    container.put({"m/1/assets": b"", "m/1/sub": b""}, metadata={"Hdi_isfolder": "True"})
    container.put({"m/1/sub/w": b"w", "m/1/empty": b""})
    sidecar = serve("--models", container.uri, "--model", f"named={container.uri}/hollow")

    assert read(sidecar.path("m").parent) == {"1/sub/w": b"w", "1/empty": b""}
    assert sidecar.load("named").refusal == (404, "not_found")


@pytest.mark.outside
def test_azure_is_listed_page_by_page(container, azure_relay, serve):
    def two_at_a_time(request):
        request.target = request.target.replace("maxresults=1000", "maxresults=2")

    files = {f"part{i}": b"%d" % i for i in range(7)}
    container.put({f"m/{name}": data for name, data in files.items()})
    container.put({f"n{i}/w": b"w" for i in range(4)})
    azure_relay.fault = two_at_a_time  # which a SAS token allows, as it signs no query
    sidecar = serve("--models", container.uri, env=_with_sas(container, azure_relay, "rl"))

    assert read(sidecar.path("m")) == files
    assert len(sidecar.client.models(all=True)) == 5
    assert any("marker" in request.query for request in azure_relay.requests)


@pytest.mark.outside
def test_a_blob_of_blocks_with_a_wrong_md5_is_no_damage(container, serve):
    from azure.storage.blob import ContentSettings

    blob = container.client.get_blob_client("models/m/w")
    blob.stage_block("1", content(1))
    blob.commit_block_list(["1"], ContentSettings(content_md5=bytearray(16)))
    sidecar = serve("--models", container.uri)

    assert read(sidecar.path("m")) == {"w": content(1)}
    assert sidecar.checked("m") == set()


@pytest.mark.outside
def test_azures_denials_say_what_is_lacking(container, azure_relay):
    container.put({"m/w": b"w"})
    wrong_key = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(azure_relay.url, "c2VjcmV0")}
    nobody = _with_sas(container, azure_relay, "r") | {"AZURE_STORAGE_SAS_TOKEN": None}

    for env, cause in [
        (wrong_key, "cannot list"),
        (_with_sas(container, azure_relay, "r"), "cannot list"),
        (_with_sas(container, azure_relay, "l"), "cannot read"),
        (nobody | {"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential"}, "no Azure credentials"),
    ]:
        refused = run("check", container.uri, env=env)
        assert (refused.returncode, cause in refused.stdout) == (6, True), refused.stdout
        assert "sig=" not in refused.stdout + refused.stderr


@pytest.mark.outside
def test_an_entra_identity_signs_in_to_azure(pytestconfig, serve, tmp_path):
    """Azurite checks the token's claims, and a stand-in for the Azure CLI makes it."""
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    now = int(time.time())
    claims = {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
    claims |= {"iss": "https://sts.windows.net/tenant/", "aud": "https://storage.azure.com"}
    parts = (json.dumps(part).encode() for part in ({"alg": "HS256"}, claims, "signature"))
    token = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts).decode()
    answer = json.dumps({"accessToken": token, "expires_on": now + 3600})
    write(tmp_path, {"bin/az": f"#!/bin/sh\necho >> {tmp_path}/calls; echo '{answer}'"})
    (tmp_path / "bin/az").chmod(0o755)
    azurite = Azurite(pytestconfig.option.azurite, "--oauth", "basic", "--cert", pem, "--key", pem)
    try:
        url = f"https://127.0.0.1:{azurite.port}"
        (container := Container(url, connection_verify=str(ca))).put({"m/w": content(1, 5 * MiB)})
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "REQUESTS_CA_BUNDLE": ca}
        env |= {"AZURE_STORAGE_SERVICE_ENDPOINT": f"{url}/{ACCOUNT}"}
        env |= {"AZURE_TOKEN_CREDENTIALS": "AzureCliCredential"}

        assert read(serve("--models", container.uri, env=env).path("m")) == {
            "w": content(1, 5 * MiB)
        }
        assert (tmp_path / "calls").read_text() == "\n"
    finally:
        azurite.stop()


def _with_sas(container, relay, permission):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas(ACCOUNT, container.name, ACCOUNT_KEY, None, permission, expiry)
    return {
        "AZURE_STORAGE_CONNECTION_STRING": None,
        "AZURE_STORAGE_ENDPOINT": f"{relay.url}/{ACCOUNT}/",
        "AZURE_STORAGE_SAS_TOKEN": f"?{sas}\n",
    }
