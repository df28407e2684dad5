"""The habits of AWS itself, and of other stores of its protocol, on stand-ins."""

import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from botocore.credentials import CredentialResolver

import modelshelf
from modelshelf_sidecar.catalog.names import find_at, find_in_repository
from modelshelf_sidecar.contract.errors import (
    BadRequest,
    ModelNotFound,
    UpstreamDenied,
    UpstreamError,
)
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.fetch.verify.store import StoreCheck
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.sources.base import File, RootMissing
from modelshelf_sidecar.sources.retry import Retries
from modelshelf_sidecar.sources.s3 import access
from modelshelf_sidecar.sources.s3.settings import is_aws_host
from modelshelf_sidecar.sources.s3.signing import Pattern
from support import aws
from support.forks import COMMAND
from support.helpers import MiB, content, read, write
from support.relay import Answer, Relay
from support.sidecar import environment

HASTY = Retries(first_pause=0.001)
KMS_DENIAL = "User: arn:aws:sts::1:assumed-role/r is not authorized to perform: kms:Decrypt"


def opened(address, retries=HASTY):
    return open_source(parse_location(address), retries)


def files_of(source):
    return {file.path: source.read_start(file, file.size) for file in source.walk()}


@pytest.fixture
def model(bucket):
    bucket.put({"m/w": "w"})
    return opened(f"{bucket.uri}/m")


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_file_that_may_no_longer_be_read_goes_on_serving(polling, bucket, relay):
    bucket.put({"churn.onnx": "onnx", "other/w": "w"})
    path = polling.path("churn.onnx")

    relay.fault = lambda request: Answer(403) if request.key else None
    polling.let_poll(4)

    assert polling.error("churn.onnx")["code"] == "upstream_denied"
    assert polling.ask("POST", "/v1/models/churn.onnx/refresh").refusal == (502, "upstream_denied")
    assert (polling.path("churn.onnx"), path.read_text()) == (path, "onnx")


def test_only_a_listing_tells_whether_a_denied_key_is_there(bucket, relay):
    bucket.put({"weights": "w", "other/w": "w"})
    relay.fault = lambda request: Answer(403) if request.key else None
    with pytest.raises(UpstreamDenied):
        find_at(opened(f"{bucket.uri}/weights"))
    with pytest.raises(ModelNotFound):
        find_in_repository(opened(bucket.uri), "absent.onnx")

    # With rights on prefixes that end in a slash, the name alone hints at a file.
    relay.fault = lambda r: None if r.query.get("prefix", "").endswith("/") else Answer(403)
    with pytest.raises(UpstreamDenied):
        find_at(opened(f"{bucket.uri}/absent.onnx"))
    with pytest.raises(RootMissing):
        find_at(opened(f"{bucket.uri}/absent"))


def test_which_hosts_are_s3_itself():
    own = """s3 s3-external-1 s3.eu-west-1 s3-us-west-2 s3.dualstack.ap-southeast-2
        s3-fips.us-gov-west-1 s3-fips-us-gov-west-1 s3-fips.dualstack.us-east-1 s3-accelerate
        s3-accelerate.dualstack bucket.vpce-0a1b-2c3d.s3.us-east-1.vpce
        accesspoint.vpce-0a1b-2c3d-us-east-1a.s3.us-east-1.vpce s3express-usw2-az1.us-west-2
        ap-123.s3-accesspoint.dualstack.us-east-1 ap-123.op-01ac.s3-outposts.us-west-2
        s3-object-lambda.us-east-1 abc.mrap.accesspoint.s3-global"""
    others = """minio-1.us-east-1.elb s3-1.us-east-1.elb s3-0a1b.elb.us-east-1 s3-lb.elb
        internal-s3-1.eu-west-1.elb dualstack.s3-1.eu-west-1.elb ec2-192-0-2-1.compute-1
        ec2-192-0-2-1.eu-west-1.compute s3abc.execute-api.us-east-1
        vpce-0a1b.vpce-svc-2c3d.us-east-1.vpce k8s3.us-east-1"""

    for domain in ".amazonaws.com", ".amazonaws.com.cn":
        assert [host for host in own.split() if not is_aws_host(host + domain)] == []
        assert [host for host in others.split() if is_aws_host(host + domain)] == []
    assert not is_aws_host("s3.amazonaws.com.example")


@pytest.mark.parametrize(
    ("host", "is_aws"),
    [("s3.cn-north-1.amazonaws.com.cn", True), ("s3-1.us-east-1.elb.amazonaws.com", False)],
)
def test_a_store_behind_a_load_balancer_is_a_store_of_its_own(host, is_aws):
    """Neither makes a request."""
    url = f"https://{host}"
    client = access.S3Session("b-1", url, None, HASTY, 1).client
    signed = client.generate_presigned_url("get_object", {"Bucket": "b-1", "Key": "k"})

    assert (opened(f"s3://{url}/b-1/m").key, signed.partition("?")[0]) == (
        ("s3://b-1/m", f"https://b-1.{host}/k") if is_aws else (f"s3://{url}/b-1/m", f"{url}/b-1/k")
    )


@pytest.mark.parametrize(
    "elsewhere",
    [
        aws.refusal(400, "AuthorizationQueryParametersError", Region="af-south-1"),
        aws.refusal(307, "TemporaryRedirect", Endpoint="b.s3-af-south-1.amazonaws.com"),
        aws.refusal(
            400,
            "IllegalLocationConstraintException",
            Message="The af-south-1 location constraint is incompatible for this endpoint.",
        ),
    ],
)
def test_a_read_alone_finds_the_buckets_region(model, relay, elsewhere):
    relay.fault = lambda r: elsewhere if r.is_read and "af-south-1" not in r.target else None

    assert files_of(model) == {"w": b"w"}


def test_a_refusal_is_quoted_and_gets_its_own_remedy(model, relay):
    [file] = model.walk()
    for status, code, message, remedy in [
        (403, "InvalidObjectState", "Not valid for the object's storage class", "restore it"),
        (403, "AccessDenied", KMS_DENIAL, "have kms:Decrypt on it"),
        (400, "KMS.DisabledException", "arn:aws:kms:1 is disabled", "KMS key is enabled"),
        (403, "RequestTimeTooSkewed", "The difference is too large", "clock"),
        (403, "AccessDenied", "Request has expired", "clock"),
        (400, "InvalidRequest", "Stored using a form of Server Side Encryption", "SSE-C"),
        (400, "ThrottlingException", "Rate exceeded", "try again later"),
        (403, "AccessDenied", "An explicit deny in a VPC endpoint policy", "are current"),
    ]:
        answer = aws.refusal(status, code, Message=f"{message}.", Region="no/region")
        relay.fault = lambda _, answer=answer: answer
        for ask in lambda: model.read_start(file, 1), lambda: list(model.walk()):
            with pytest.raises(UpstreamError) as refused:
                ask()
            quoted, _, advice = str(refused.value).partition("); ")
            assert quoted.endswith(f"{status} {code} ({message}")
            assert remedy in advice


def test_a_signature_that_a_server_repeats_is_not_quoted(model, relay):
    [file] = model.walk()
    relay.fault = lambda r: aws.refusal(403, "AccessDenied", Message=f"Not\x1b\n{r.target} now")

    with pytest.raises(UpstreamDenied, match=r"AccessDenied \(Not … now\)"):
        model.read_start(file, 1)


@pytest.mark.also_on_minio
def test_a_bucket_that_bills_the_requester(model, s3, relay, monkeypatch, tmp_path):
    relay.fault = aws.requester_pays
    with pytest.raises(UpstreamDenied, match="set AWS_REQUEST_PAYER=requester"):
        files_of(model)

    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    address = f"{s3.bucket().uri}/m"
    modelshelf.publish(write(tmp_path / "trained", {"w": "paid"}), address)
    assert files_of(opened(address))["1/w"] == b"paid"
    assert opened(f"{address}/LATEST").as_file()

    monkeypatch.setenv("AWS_REQUEST_PAYER", "owner")
    with pytest.raises(BadRequest, match="set it to `requester`"):
        opened("s3://another/m")


def test_the_agreement_to_pay_is_signed_as_boto_signs_it(monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    client = access.S3Session("b-1", None, None, HASTY, 1).client

    def presign(key):
        return client.generate_presigned_url("get_object", {"Bucket": "b-1", "Key": key})

    assert Pattern(presign, "testsecret", {"x-amz-request-payer": "requester"}).fits


def test_a_directory_bucket(s3, relay):
    bucket = s3.bucket(name := f"test-{uuid.uuid4().hex[:12]}")
    bucket.put({"m/w": "w", "churn.onnx": "onnx", "churned.onnx": "other"})

    def express(request):  # moto knows the bucket by a plain name.
        request.target = request.target.replace("--use1-az4--x-s3", "")
        return aws.express(request)

    relay.fault, repository = express, opened(f"s3://{name}--use1-az4--x-s3/models")

    assert files_of(repository.child("m")) == {"w": b"w"}
    assert find_in_repository(repository, "churn").source.key.endswith("/churn.onnx")
    with pytest.raises(ModelNotFound):
        find_in_repository(repository, "absent")
    assert repository.listed_checksum(repository.child("churn.onnx").as_file()) is None
    assert sum(request.target.endswith("?session") for request in relay.requests) == 1

    relay.fault = lambda _: aws.refusal(403, "AccessDenied")
    with pytest.raises(UpstreamDenied, match="have s3express:CreateSession"):
        files_of(opened("s3://another--use1-az4--x-s3"))


def test_a_store_that_cannot_describe_a_part_is_not_asked_again(bucket, relay, tmp_path):
    bucket.put_in_parts("m/w", parts := [content(1, 5 * MiB), b"rest"])
    [file] = (source := opened(f"{bucket.uri}/m")).walk()
    copy = write(tmp_path, {"w": b"".join(parts)}) / "w"

    for status in 501, 416, 405, 400:
        relay.fault = lambda r, status=status: Answer(status) if "partNumber" in r.query else None
        assert not StoreCheck(source, strict=False).compare(copy, file).against
    assert sum("partNumber" in request.query for request in relay.requests) <= 5


def test_denials_seldom_start_a_new_session_under_a_role(
    bucket, relay, site, no_keys, monkeypatch, tmp_path
):
    aws.act_as_sts(site)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", site.url)
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(write(tmp_path, {"t": "token"}) / "t"))
    bucket.put({"m/w": "w"})
    relay.fault = lambda _: Answer(403)

    for _ in range(5):
        with pytest.raises(UpstreamDenied):
            files_of(opened(bucket.uri))
    assert len(site.requests) == 2

    # Once the pause is over, a session that was revoked is replaced.
    source = opened(bucket.uri, HASTY._replace(sign_in_pause=0))
    for revoked in "role3", "role4":
        relay.fault = lambda r, key=revoked: Answer(403) if key in aws.signed_with(r) else None
        assert files_of(source) == {"m/w": b"w"}
    assert len(site.requests) == 5


def test_credentials_are_not_searched_for_again_until_there_is_cause(
    model, relay, no_keys, monkeypatch, tmp_path
):
    searches, search = [], CredentialResolver.load_credentials
    monkeypatch.setattr(
        CredentialResolver, "load_credentials", lambda self: searches.append(1) or search(self)
    )
    monkeypatch.setattr(access, "_PATTERN_SECONDS", 0)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    relay.fault = lambda r: None if "newkey" in aws.signed_with(r) else Answer(403)

    for _ in range(5):
        with pytest.raises(UpstreamDenied, match="no AWS credentials were found"):
            model.read_start(File("w", 1, ""), 1)
    assert len(searches) == 2

    write(tmp_path, {"keys": "[default]\naws_access_key_id=newkey\naws_secret_access_key=s"})
    assert files_of(model) == {"w": b"w"}


@pytest.fixture
def secure_relay(s3, authority, tls, tmp_path):
    """Its authority is in the file that KServe would mount."""
    authority.cert_pem.write_to_path(tmp_path / "cabundle.crt")
    yield (relay := Relay(s3.port, tls))
    relay.stop()


def test_kserves_container_with_two_models_and_a_ca_bundle(s3, secure_relay, tmp_path):
    example = Path(__file__).parents[2] / "deploy/examples/kserve-storage-container.yaml"
    spec = yaml.safe_load(example.read_text())["spec"]
    (bucket := s3.bucket()).put({"base/w": "base", "adapter/w": "adapter"})
    env = {"CA_BUNDLE_CONFIGMAP_NAME": "ca", "CA_BUNDLE_VOLUME_MOUNT_POINT": tmp_path}
    env |= {"AWS_ENDPOINT_URL": secure_relay.url, "PATH": f"{Path(COMMAND).parent}:/bin"}
    to = tmp_path / "mnt"
    pairs = f"{bucket.uri}/base", to / "a", f"{bucket.uri}/adapter", to / "b"

    subprocess.run([*spec["container"]["command"], *pairs], env=environment(env), check=True)

    assert read(to) == {"a/w": b"base", "b/w": b"adapter"}
    assert spec["supportsMultiModelDownload"]
    assert {"prefix": "s3://"} not in spec["supportedUriFormats"]


def test_kserves_variables(s3, secure_relay, monkeypatch):
    (bucket := s3.bucket()).put({"m/w": "w"}, ACL="public-read")
    monkeypatch.setenv("S3_VERIFY_SSL", "0")
    monkeypatch.setenv("awsAnonymousCredential", "True")

    assert files_of(opened(f"s3://{secure_relay.url}/{bucket.name}/models/m")) == {"w": b"w"}
    assert not any("credential" in aws.signed_with(r) for r in secure_relay.requests)

    for variable, endpoint, host in [
        ("S3_USER_VIRTUAL_BUCKET", "https://store.example", "b-1.store.example"),
        ("S3_USE_ACCELERATE", None, "b-1.s3-accelerate.amazonaws.com"),
    ]:
        monkeypatch.setenv(variable, "true")
        monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
        client = access.S3Session("b-1", endpoint, None, HASTY, 1).client  # It makes no request.
        signed = client.generate_presigned_url("get_object", {"Bucket": "b-1", "Key": "k"})
        assert signed == f"https://{host}/k"
    access.custom_endpoint.cache_clear()
