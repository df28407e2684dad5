"""Endpoints, credentials, rights and certificates. MinIO checks what moto would let pass."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme

from modelshelf import UpstreamError
from support.helpers import MiB, content, free_port, read, until, write
from support.quick import QUICK
from support.relay import Answer
from support.s3 import KEY, SECRET, S3Server
from support.sidecar import run

pytestmark = pytest.mark.also_on_minio

NO_CREDENTIALS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


def policy(*statements):
    allowed = [{"Effect": "Allow", **statement} for statement in statements]
    return json.dumps({"Version": "2012-10-17", "Statement": allowed})


def may_read(bucket, keys="*"):
    return {"Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket.name}/{keys}"]}


def may_list(bucket):
    return {"Action": ["s3:ListBucket"], "Resource": [f"arn:aws:s3:::{bucket.name}"]}


def credentials_for(server, *statements):
    granted = server.connect("sts").assume_role(
        RoleArn="arn:minio:iam:::role/test", RoleSessionName="test", Policy=policy(*statements)
    )["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
    }


@pytest.fixture
def own_minio(pytestconfig, tmp_path):
    started = []

    def start(**options):
        started.append(S3Server(tmp_path / "minio", pytestconfig.option.minio, **options).start())
        return started[0]

    yield start
    started[0].stop()


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_tritons_spelling_names_the_endpoint(s3, serve, scheme):
    (bucket := s3.bucket()).put({"m/1/w": "w"})
    sidecar = serve("--models", f"s3://{scheme}127.0.0.1:{s3.port}/{bucket.name}/models")

    assert read(sidecar.path("m")) == {"w": b"w"}


def test_a_cached_model_never_answers_for_another_endpoint(serve, bucket):
    sidecar = serve("--models", bucket.uri, wrapper=QUICK)
    bucket.put({"m/w": "w"})
    sidecar.path("m")

    sidecar.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{(port := free_port())}"}
    reply = sidecar.restart().load("m")

    assert reply.refusal == (502, "upstream_unavailable")
    assert f"127.0.0.1:{port}" in reply.message


def test_requests_go_through_the_usual_proxy(s3, serve, bucket, relay):
    bucket.put({"m/w": "w"})
    env = {"AWS_ENDPOINT_URL": s3.url, "http_proxy": relay.url, "NO_PROXY": None, "no_proxy": None}

    assert read(serve("--models", bucket.uri, env=env).path("m")) == {"w": b"w"}
    assert [request.target.startswith(s3.url) for request in relay.requests] == [True, True]


def test_a_bucket_in_another_region_is_followed(sidecar, bucket, relay):
    bucket.put({"m/w": "w"})
    moved = Answer(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-north-1"})
    relay.fault = lambda r: moved if "eu-north-1" not in f"{r.target}{r.headers}" else None

    assert read(sidecar.path("m")) == {"w": b"w"}


def test_what_is_not_s3_is_not_taken_for_an_empty_bucket(sidecar, relay):
    no_etag = "<IsTruncated>false</IsTruncated><Contents><Key>k</Key><Size>1</Size></Contents>"
    for inside in "<p>Sign in</p>", "<IsTruncated>true</IsTruncated>", no_etag:
        answer = Answer(200, body=f"<Page>{inside}</Page>".encode())
        relay.fault = lambda request, answer=answer: answer

        assert "does not answer as S3" in sidecar.load("m").message


def test_a_revision_that_cannot_be_read_is_not_tried_without_end(sidecar, bucket, relay):
    bucket.put({"m/w": "w"})
    relay.fault = lambda request: Answer(403) if request.is_read else None

    assert {sidecar.load("m").refusal for _ in range(10)} == {(502, "upstream_denied")}
    assert len(relay.reads()) < 5

    relay.fault = lambda request: None
    assert sidecar.client.refresh("m")["changed"]


def test_a_shared_file_is_read_from_its_own_key_if_anothers_fails(
    sidecar, bucket, relay, background
):
    bucket.put({"denied/w": "same", "allowed/w": "same"})
    gate = relay.gate_reads("denied/")
    relay.fault = lambda r: gate(r) or (Answer(403) if r.key == "denied/w" else None)
    denied = background(sidecar.load, "denied")
    gate.wait()
    allowed = background(sidecar.path, "allowed")
    until(lambda: sidecar.status("allowed")["fetches"])
    gate.open()

    assert (denied.result().status, read(allowed.result())) == (502, {"w": b"same"})


def test_no_signature_reaches_an_error_or_the_log(sidecar, bucket, relay):
    bucket.put({"m/w": "w"})
    relay.fault = lambda r: Answer(403, body=r.target.encode()) if r.is_read else None

    reply = sidecar.load("m")

    assert reply.refusal == (502, "upstream_denied")
    assert "s3:GetObject" in reply.message
    for text in reply.message, sidecar.log, json.dumps(sidecar.status("m")):
        assert not any(secret in text for secret in ("X-Amz", KEY, SECRET))


@pytest.mark.outside
class TestWithSignaturesChecked:
    def test_a_wrong_secret(self, serve, bucket):
        bucket.put({"m/w": "w"})
        reply = serve("--models", bucket.uri, env={"AWS_SECRET_ACCESS_KEY": "wrong"}).load("m")

        assert reply.refusal == (502, "upstream_denied")
        assert "SignatureDoesNotMatch" in reply.message

    def test_rights_on_one_prefix_only(self, s3, serve, bucket):
        bucket.put({"ours/m/1/w": "w", "theirs/m/1/w": "w", "file.onnx": "onnx"})
        within = {"Condition": {"StringLike": {"s3:prefix": ["models/ours/*"]}}}
        rights = may_read(bucket, "models/ours/*"), may_read(bucket, "models/file.onnx")
        sidecar = serve(
            *("--models", f"{bucket.uri}/ours", "--model", f"theirs={bucket.uri}/theirs/m"),
            *("--model", f"file={bucket.uri}/file.onnx"),
            env=credentials_for(s3, may_list(bucket) | within, *rights),
        )

        assert read(sidecar.path("m")) == {"w": b"w"}
        assert sidecar.path("file").read_text() == "onnx"
        assert sidecar.load("absent").refusal == (404, "not_found")
        assert sidecar.load("theirs").refusal == (502, "upstream_denied")
        states = {model["name"]: model["state"] for model in sidecar.client.models(all=True)}
        assert states == {"m": "cached", "file": "cached", "theirs": "failed"}

    def test_the_policy_in_the_docs_is_enough(self, s3, serve, bucket):
        page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
        given = page.partition("```json")[2].partition("```")[0]
        rights = json.loads(given.replace(":::bucket", f":::{bucket.name}"))["Statement"]
        bucket.put({"m/1/w": "1", "m/2/w": "2", "m/LATEST": "1", "file.onnx": "onnx"})
        sidecar = serve("--models", bucket.uri, env=(keys := credentials_for(s3, *rights)))

        assert (read(sidecar.path("m")), sidecar.path("file").name) == ({"w": b"1"}, "file.onnx")
        assert sidecar.load("absent").status == 404
        assert run("check", bucket.uri, env=keys).returncode == 0

    def test_a_public_bucket_needs_no_credentials(self, s3, serve, bucket):
        bucket.put({"m/w": "w"})
        sidecar = serve("--models", bucket.uri, env=NO_CREDENTIALS)
        with pytest.raises(UpstreamError, match="no AWS credentials were found"):
            sidecar.client.load("m")

        anyone = {"Principal": {"AWS": ["*"]}}
        public = policy(may_list(bucket) | anyone, may_read(bucket) | anyone)
        s3.client.put_bucket_policy(Bucket=bucket.name, Policy=public)

        assert read(sidecar.path("m")) == {"w": b"w"}

    def test_a_private_ca_directly_and_through_a_proxy(self, own_minio, serve, relay, tmp_path):
        certificate = (authority := trustme.CA()).issue_cert("127.0.0.1")
        files = {
            "ca.pem": authority.cert_pem.bytes(),
            "minio/certs/public.crt": certificate.cert_chain_pems[0].bytes(),
            "minio/certs/private.key": certificate.private_key_pem.bytes(),
        }
        server = own_minio(ca_bundle=str(write(tmp_path, files) / "ca.pem"))
        (bucket := server.bucket()).put({"m/w": content("w", 5 * MiB)})
        uri = f"s3://{server.url}/{bucket.name}/models"

        assert "set AWS_CA_BUNDLE" in serve("--models", uri).load("m").message
        trusting = serve("--models", uri, env={"AWS_CA_BUNDLE": tmp_path / "ca.pem"})
        assert read(trusting.path("m")) == {"w": content("w", 5 * MiB)}

        relay.upstream_port, proxy = server.port, relay.url.replace("//", "//me:p%40ss@")
        env = {**trusting.env, "https_proxy": proxy, "NO_PROXY": None, "no_proxy": None}
        assert read(serve("--models", uri, env=env).path("m")) == {"w": content("w", 5 * MiB)}
        logins = [
            {k.lower(): v for k, v in r.headers.items()}["proxy-authorization"]
            for r in relay.requests
        ]
        assert (len(logins) > 1, set(logins)) == (True, {"Basic bWU6cEBzcw=="})

    @pytest.mark.parametrize("supply", ["keys", "process"])
    def test_credentials_that_expire_while_it_runs(self, own_minio, serve, tmp_path, supply):
        # MinIO's shortest lifetime is 15 minutes, so here its secret is changed instead.
        def issue(secret):
            expires = (datetime.now(UTC) + timedelta(seconds=60)).isoformat()
            answer = {"AccessKeyId": KEY, "SecretAccessKey": secret, "Expiration": expires}
            files = {
                "answer.json": json.dumps({"Version": 1, **answer}),
                "process": f"[default]\ncredential_process = cat {tmp_path}/answer.json",
                "keys": f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {secret}",
            }
            write(tmp_path, files)

        server = own_minio()
        (bucket := server.bucket()).put({"a/w": "a", "b/w": "b"})
        issue(SECRET)
        env = {"AWS_ENDPOINT_URL": server.url, "AWS_SHARED_CREDENTIALS_FILE": tmp_path / supply}
        sidecar = serve("--models", bucket.uri, env=NO_CREDENTIALS | env)
        sidecar.path("a")

        server.stop()
        server.start(secret="the-next-secret")
        assert sidecar.load("b").refusal == (502, "upstream_denied")
        assert sidecar.load("a").json["hit"]

        issue("the-next-secret")
        assert read(sidecar.path("b")) == {"w": b"b"}

    def test_credentials_that_expire_during_a_fetch(self, s3, serve, bucket, relay, tmp_path):
        def issue():
            keys = credentials_for(s3, may_list(bucket), may_read(bucket))
            write(tmp_path, {"keys": "[default]\n" + "\n".join(map("=".join, keys.items()))})
            return keys["AWS_ACCESS_KEY_ID"]

        def expire(request):
            return (
                Answer(400, "ExpiredToken") if request.start and first in request.target else None
            )

        bucket.put({"m/w": content("w", 5 * MiB), "warm/w": "w"})
        first = issue()
        env = NO_CREDENTIALS | {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"}
        sidecar = serve("--models", bucket.uri, env=env)
        sidecar.path("warm")
        second, relay.fault = issue(), expire

        assert read(sidecar.path("m")) == {"w": content("w", 5 * MiB)}
        assert {2 * MiB, 4 * MiB} <= {r.start for r in relay.reads() if second in r.target}
