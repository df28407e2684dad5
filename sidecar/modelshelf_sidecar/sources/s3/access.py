"""The standard AWS settings, turned into a signer and connections."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any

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

from ...contract.errors import BadRequest
from ...tls.trust import Trust
from ..http.connections import CONNECT_SECONDS, Answer, Connections
from ..retry import Retries
from .signing import Pattern

if TYPE_CHECKING:
    from botocore.credentials import ReadOnlyCredentials
    from types_boto3_s3 import S3Client

CONNECTIONS = 64

_PATTERN_SECONDS = 10
_PARSERS = "response_parser_factory"
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn")


class S3Session:
    """boto lists and signs. Bodies go through `Connections`, as boto costs too much per request."""

    def __init__(
        self, bucket: str, session: botocore.session.Session, client: "S3Client", retries: Retries
    ) -> None:
        self.client, self._retries = client, retries
        self.credentials = _credentials(session)  # as they were at first
        self._bucket, self._session = bucket, session
        self._lock = threading.Lock()
        self._pattern: Pattern | None = None
        self._pattern_due = 0.0
        self._connections: Connections | None = None

    def get(self, key: str, headers: Mapping[str, str]) -> AbstractContextManager[Answer]:
        with self._lock:
            # Made anew now and then, so that a long fetch outlives the credentials it began with.
            if not self._pattern or time.monotonic() >= self._pattern_due:
                credentials = _credentials(self._session)
                self._pattern = Pattern(self._presign, credentials and credentials.secret_key)
                self._pattern_due = time.monotonic() + _PATTERN_SECONDS
            if not self._connections:
                self._connections = _connections(
                    self._pattern.origin, _ca_bundle(self._session), self._retries.stall_seconds
                )
        return self._connections.get(self._pattern.target(key), headers)

    @property
    def identity(self) -> str:
        if not (found := self._session.get_credentials()) or not self.credentials:
            return "none: no credentials were found"
        profile = f", profile {self._session.profile}" if self._session.profile else ""
        return f"the access key …{str(self.credentials.access_key)[-4:]} ({found.method}{profile})"

    def is_outdated(self) -> bool:
        return _credentials(_session()) != self.credentials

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
    return None if (parts.host or "").endswith(_AWS_DOMAINS) else parts.url.rstrip("/")


def configured_region() -> str | None:
    return os.environ.get("AWS_REGION") or _session().get_config_variable("region")


def connect(
    bucket: str, endpoint: str | None, region: str | None, retries: Retries, upload_tries: int = 0
) -> S3Session:
    """Reads the settings and credentials anew. Without any, requests go unsigned."""
    session = _session()
    credentials = _credentials(session)
    options: dict[str, Any] = {}
    if not custom_endpoint(endpoint):
        # Left on "auto", boto signs URLs for the global host, which newer regions do not answer.
        options["s3"] = {"addressing_style": "virtual", **(session.get_config_variable("s3") or {})}
    if upload_tries:
        # Without TLS boto would hash each file again to sign it. SHA256SUMS vouches for the files,
        # and is signed itself.
        own = options.get("s3") or session.get_config_variable("s3") or {}
        options["s3"] = {"payload_signing_enabled": False, **own}
    config = Config(
        signature_version="s3v4" if credentials else UNSIGNED,
        retries={"total_max_attempts": upload_tries or 1},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=retries.stall_seconds,
        max_pool_connections=CONNECTIONS,
        **options,
    )
    return S3Session(bucket, session, _client(session, endpoint, region, config), retries)


@cache
def _loader() -> botocore.loaders.Loader:
    """Shared by all sessions: reading the service's description is most of a client's cost."""
    return botocore.loaders.create_loader()


def _session() -> botocore.session.Session:
    session = botocore.session.Session()
    session.register_component("data_loader", _loader())
    return session


def _credentials(session: botocore.session.Session) -> "ReadOnlyCredentials | None":
    found = session.get_credentials()
    return found.get_frozen_credentials() if found else None


def _client(
    session: botocore.session.Session, endpoint: str | None, region: str | None, config: Config
) -> "S3Client":
    # The AWS CLI and the other SDKs read AWS_REGION, and boto does not.
    region = region or os.environ.get("AWS_REGION") or None
    # Parsing times is half of a listing's cost, and we use none. Credentials do need theirs.
    usual, hasty = session.get_component(_PARSERS), ResponseParserFactory()
    hasty.set_parser_defaults(timestamp_parser=str)
    session.register_component(_PARSERS, hasty)
    try:
        return boto3.Session(botocore_session=session).client(
            "s3", region, endpoint_url=endpoint, config=config
        )
    finally:
        session.register_component(_PARSERS, usual)


def _ca_bundle(session: botocore.session.Session) -> str:
    """The bundle that boto itself trusts."""
    named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return str(named or get_cert_path(True))


def _connections(origin: str, ca_bundle: str, stall_seconds: float) -> Connections:
    proxy = get_environ_proxies(origin).get(origin.partition(":")[0])
    return Connections(origin, Trust(ca_bundle, system=False), proxy, stall_seconds)
