"""What a host's name, a bucket's name and the variables that boto does not read say about S3."""

import os
import re

from ...contract.errors import BadRequest

# Load balancers, EC2 machines and API gateways are under amazonaws.com too, and may be named s3-….
# It decides the keys of stored snapshots: a bucket is the same one through each of these hosts.
_AWS_HOST = re.compile(
    r"(.+\.)?s3(express)?(-[a-z0-9-]+)?(\.dualstack)?(\.[a-z]{2}(-[a-z]+)+-\d+)?(\.vpce)?"
    r"\.amazonaws\.com(\.cn)?"
)


def is_aws_host(host: str) -> bool:
    return bool(_AWS_HOST.fullmatch(host))


def is_directory_bucket(name: str) -> bool:
    """S3 Express, or an access point to it."""
    return name.endswith(("--x-s3", "--xa-s3"))


def requester_pays() -> bool:
    """AWS's tools have only a flag for this. The variable is GDAL's."""
    said = os.environ.get("AWS_REQUEST_PAYER", "").strip().lower()
    if said not in ("requester", "true", "false", ""):
        raise BadRequest("AWS_REQUEST_PAYER is not valid: set it to `requester`, or unset it")
    return said in ("requester", "true")


# KServe turns a secret's annotations into the variables below, for its storage initializer.


def is_anonymous() -> bool:
    return _is_true("awsAnonymousCredential")


def verifies_certificates() -> bool:
    return os.environ.get("S3_VERIFY_SSL", "").strip().lower() not in ("0", "false")


def addressing() -> dict[str, object]:
    """As boto's options."""
    options: dict[str, object] = {}
    if _is_true("S3_USER_VIRTUAL_BUCKET"):  # That is how KServe spells it.
        options["addressing_style"] = "virtual"
    if _is_true("S3_USE_ACCELERATE"):
        options["use_accelerate_endpoint"] = True
    return options


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() == "true"
