"""The standard AWS settings, turned into a signer and connections."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import boto3
import botocore.loaders
import botocore.session
import urllib3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from botocore.httpsession import get_cert_path
from botocore.parsers import ResponseParserFactory
from botocore.utils import get_environ_proxies

from ...contract.digest import digest
from ...contract.errors import BadRequest
from ...tls.trust import Trust
from ..http.answer import Answer
from ..http.connections import CONNECT_SECONDS, Connections
from ..retry import Retries
from . import settings
from .signing import Pattern

if TYPE_CHECKING:
    from botocore.model import OperationModel
    from types_boto3_s3 import S3Client

CONNECTIONS = 64

_PATTERN_SECONDS = 10
_PARSERS = "response_parser_factory"
_FIXED_KEYS = "env", "shared-credentials-file", "config-file"  # boto's names for their origins


class S3Session:
    """boto lists and signs. Bodies go through `Connections`, as boto costs too much per request."""

    def __init__(
        self, bucket: str, endpoint: str | None, region: str | None, retries: Retries, tries: int
    ) -> None:
        """Reads the settings and credentials anew. Without any, requests go unsigned.

        With more than one of `tries`, boto repeats its requests itself, as an upload needs.
        """
        self._bucket, self._session, self._retries = bucket, _session(), retries
        self._files = _settings_files(self._session)
        # Kept, since boto would search again each time where it has found none.
        self._credentials = None if settings.is_anonymous() else self._session.get_credentials()
        self.is_anonymous = self._credentials is None
        self.client = _client(self._session, endpoint, region, self._config(endpoint, tries))
        self._headers: dict[str, str] = {}
        if settings.requester_pays() and not settings.is_directory_bucket(bucket):
            self._headers["x-amz-request-payer"] = "requester"
            self.client.meta.events.register("before-parameter-build.s3", _agree_to_pay)
        self._lock = threading.Lock()
        self._pattern: Pattern | None = None
        self._pattern_due = 0.0
        self._connections: Connections | None = None

    def get(self, key: str, headers: Mapping[str, str]) -> AbstractContextManager[Answer]:
        with self._lock:
            # Made anew now and then, so that a long fetch outlives the credentials it began with.
            if not self._pattern or time.monotonic() >= self._pattern_due:
                found = self._credentials
                secret = found.get_frozen_credentials().secret_key if found else None
                self._pattern = Pattern(self._presign, secret, self._headers)
                self._pattern_due = time.monotonic() + _PATTERN_SECONDS
            if not self._connections:
                self._connections = _connections(
                    self._pattern.origin, _ca_bundle(self._session), self._retries.stall_seconds
                )
        return self._connections.get(self._pattern.target(key), {**headers, **self._headers})

    @property
    def identity(self) -> str:
        if settings.is_anonymous():
            return "none: awsAnonymousCredential is set"
        if not (found := self._credentials):
            return "none: no credentials were found"
        profile = f", profile {self._session.profile}" if self._session.profile else ""
        return f"the access key …{str(found.access_key)[-4:]} ({found.method}{profile})"

    @property
    def region(self) -> str:
        return self.client.meta.region_name.replace("aws-global", "us-east-1")

    @property
    def has_fixed_keys(self) -> bool:
        return self._credentials is not None and self._credentials.method in _FIXED_KEYS

    def is_outdated(self) -> bool:
        """boto renews credentials that say when they expire, but not a rewritten file of keys."""
        return _settings_files(self._session) != self._files

    def _config(self, endpoint: str | None, tries: int) -> Config:
        options: dict[str, Any] = {}
        if not custom_endpoint(endpoint):
            # Left on "auto", boto signs URLs for the global host, which newer regions ignore.
            options["addressing_style"] = "virtual"
        if tries > 1:
            # Without TLS boto would hash each file again to sign it. SHA256SUMS vouches for the
            # files, and is signed itself.
            options["payload_signing_enabled"] = False
        options |= (self._session.get_config_variable("s3") or {}) | settings.addressing()
        # Left to itself boto presigns in an older way, but a directory bucket has its own.
        signature = None if settings.is_directory_bucket(self._bucket) else "s3v4"
        return Config(
            signature_version=UNSIGNED if self.is_anonymous else signature,
            retries={"total_max_attempts": tries},
            connect_timeout=CONNECT_SECONDS,
            read_timeout=self._retries.stall_seconds,
            max_pool_connections=CONNECTIONS,
            s3=cast(Any, options),
        )

    def _presign(self, key: str) -> str:
        return self.client.generate_presigned_url(
            "get_object", {"Bucket": self._bucket, "Key": key}
        )


@cache
def custom_endpoint(named: str | None) -> str | None:
    """The server that the settings lead to, or None for AWS. Looks for no credentials."""
    try:
        url = _client(_session(), named, None, Config(signature_version=UNSIGNED)).meta.endpoint_url
    except (BotoCoreError, ValueError) as error:
        raise BadRequest(f"the AWS settings are not valid: {error}") from None
    parts = urllib3.util.parse_url(url)._replace(auth=None)
    return None if settings.is_aws_host(parts.host or "") else parts.url.rstrip("/")


def configured_region() -> str | None:
    return os.environ.get("AWS_REGION") or _session().get_config_variable("region")


@cache
def _loader() -> botocore.loaders.Loader:
    """Shared by all sessions: reading the service's description is most of a client's cost."""
    return botocore.loaders.create_loader()


def _session() -> botocore.session.Session:
    session = botocore.session.Session()
    session.register_component("data_loader", _loader())
    return session


def _settings_files(session: botocore.session.Session) -> str:
    """Changes with the content of the files that hold keys and profiles."""
    contents = []
    for variable in "credentials_file", "config_file":
        with suppress(OSError):
            path = os.path.expanduser(os.path.expandvars(session.get_config_variable(variable)))
            contents.append(Path(path).read_bytes().hex())
    return digest(contents)


def _agree_to_pay(params: dict[str, Any], model: "OperationModel", **_: object) -> None:
    if model.input_shape and "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"


def _client(
    session: botocore.session.Session, endpoint: str | None, region: str | None, config: Config
) -> "S3Client":
    # The AWS CLI and the other SDKs read AWS_REGION, and boto does not.
    region = region or os.environ.get("AWS_REGION") or None
    verify = None  # as the settings say
    if not settings.verifies_certificates():
        verify = False
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    # Parsing times is half of a listing's cost, and we use none. Credentials do need theirs.
    usual, hasty = session.get_component(_PARSERS), ResponseParserFactory()
    hasty.set_parser_defaults(timestamp_parser=str)
    session.register_component(_PARSERS, hasty)
    try:
        return boto3.Session(botocore_session=session).client(
            "s3", region, endpoint_url=endpoint, config=config, verify=verify
        )
    finally:
        session.register_component(_PARSERS, usual)


def _ca_bundle(session: botocore.session.Session) -> str:
    """The bundle that boto itself trusts."""
    named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return str(named or get_cert_path(True))


def _connections(origin: str, ca_bundle: str, stall_seconds: float) -> Connections:
    proxy = get_environ_proxies(origin).get(origin.partition(":")[0])
    verify = settings.verifies_certificates()
    trust = Trust(ca_bundle if verify else "", system=False, verify=verify)
    return Connections(origin, trust, proxy, stall_seconds)
