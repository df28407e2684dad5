"""The standard AWS settings, turned into a signer and connections."""

import os
import ssl
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import boto3
import botocore.loaders
import botocore.session
import urllib3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from ..contract.errors import BadRequest

if TYPE_CHECKING:
    from botocore.credentials import ReadOnlyCredentials
    from types_boto3_s3 import S3Client

CONNECT_SECONDS = 5
STALL_SECONDS = 10
CONNECTIONS = 64

_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn")


@dataclass(frozen=True)
class Access:
    """boto lists and signs. Bodies go through `pool`, since boto costs too much per request."""

    client: "S3Client"
    pool: urllib3.PoolManager
    credentials: "ReadOnlyCredentials | None"  # as they were at first

    def drop_connections(self) -> None:
        """The idle ones. Those in use go on."""
        self.client.close()
        self.pool.clear()

    def is_outdated(self) -> bool:
        return _credentials(_session()) != self.credentials


@cache
def custom_endpoint(named: str | None) -> str | None:
    """The server that the settings lead to, or None for AWS. Looks for no credentials."""
    try:
        url = _client(_session(), named, None, Config(signature_version=UNSIGNED)).meta.endpoint_url
    except (BotoCoreError, ValueError) as error:
        raise BadRequest(f"the AWS settings are not valid: {error}") from None
    parts = urllib3.util.parse_url(url)._replace(auth=None)
    return None if (parts.host or "").endswith(_AWS_DOMAINS) else parts.url.rstrip("/")


def connect(endpoint: str | None, region: str | None) -> Access:
    """Reads the settings and credentials anew. Without any, requests go unsigned."""
    session = _session()
    credentials = _credentials(session)
    options: dict[str, Any] = {}
    if not custom_endpoint(endpoint):
        # Left on "auto", boto signs URLs for the global host, which newer regions do not answer.
        options["s3"] = {"addressing_style": "virtual", **(session.get_config_variable("s3") or {})}
    config = Config(
        signature_version="s3v4" if credentials else UNSIGNED,
        retries={"total_max_attempts": 1},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=STALL_SECONDS,
        max_pool_connections=CONNECTIONS,
        **options,
    )
    client = _client(session, endpoint, region, config)
    return Access(client, _pool(client.meta.endpoint_url, _ca_bundle(session)), credentials)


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
    return boto3.Session(botocore_session=session).client(
        "s3", region, endpoint_url=endpoint, config=config
    )


def _ca_bundle(session: botocore.session.Session) -> str:
    """The bundle that boto itself trusts."""
    named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return str(named or get_cert_path(True))


def _pool(url: str, ca_bundle: str) -> urllib3.PoolManager:
    options: dict[str, Any] = {
        "maxsize": CONNECTIONS,
        "retries": False,
        "timeout": urllib3.Timeout(connect=CONNECT_SECONDS, read=STALL_SECONDS),
    }
    scheme = url.partition(":")[0]
    if scheme == "https":
        # One context for all connections, or each would parse the bundle again.
        options["ssl_context"] = context = urllib3.util.create_urllib3_context()
        context.load_verify_locations(ca_bundle)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As lenient as boto's listings are.
    if not (proxy := get_environ_proxies(url).get(scheme)):
        return urllib3.PoolManager(**options)
    parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
    return urllib3.ProxyManager(parts._replace(auth=None).url, proxy_headers=headers, **options)
