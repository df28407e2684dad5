"""The three S3 requests that we make, and what their failures mean."""

import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import botocore.exceptions
import urllib3
from botocore.parsers import ResponseParserError

from ..contract.errors import UpstreamDenied, UpstreamError
from ..contract.locations import S3Location
from .base import Changed, File, Folder, Interrupted
from .connections import Answer, NoAnswer
from .retry import retrying
from .s3_access import Access, connect, custom_endpoint
from .tally import count_listing

if TYPE_CHECKING:
    from types_boto3_s3.type_defs import ListObjectsV2OutputTypeDef

T = TypeVar("T")

_PIECE_BYTES = 512 << 10
_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")
_BAD_CREDENTIALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidTokenId"}
_NETWORK_FAULTS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    NoAnswer,
)


class _Gone(Changed):
    """404: the key, or the whole bucket."""


class _Silence(Interrupted):
    pass


class Bucket:
    def __init__(self, name: str, endpoint: str | None) -> None:
        self._name, self._endpoint = name, endpoint
        self.identity = str(S3Location(name, endpoint=custom_endpoint(endpoint)))
        self._own_tls = (custom_endpoint(endpoint) or "").startswith("https:")
        self._region: str | None = None
        self._access: Access | None = None
        self._anonymous = False
        self._connecting = threading.Lock()

    @property
    def is_bound_by_decryption(self) -> bool:
        """AWS limits each connection, and so does distance. Else the processor is the limit."""
        return self._own_tls and bool(self._access and self._access.is_near)

    def address(self, key: str) -> str:
        address = str(S3Location(self._name, key, self._endpoint))
        return address if address.isprintable() else repr(address)

    def list(self, prefix: str, delimiter: str) -> Iterator[File | Folder]:
        query: dict[str, Any] = {"Bucket": self._name, "Prefix": prefix}
        if delimiter:
            query["Delimiter"] = delimiter

        def next_page(access: Access) -> "ListObjectsV2OutputTypeDef":
            count_listing()
            page = access.client.list_objects_v2(**query)
            self._note_region(access, page["ResponseMetadata"]["HTTPHeaders"])
            if lacking := _lacking(page):
                raise UpstreamError(
                    f"{self.identity} does not answer as S3, as its listing has no {lacking}: "
                    "check the endpoint"
                )
            return page

        while True:
            try:
                page = retrying(partial(self._request, "list", prefix, next_page))
            except _Gone:
                if "ContinuationToken" in query:
                    raise
                return
            for folder in page.get("CommonPrefixes", ()):
                yield Folder(folder["Prefix"])
            for item in page.get("Contents", ()):
                yield File(item["Key"], item["Size"], _unquoted(item.get("ETag", "")))
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def head(self, key: str) -> File | None:
        def ask(access: Access) -> File:
            found = access.client.head_object(Bucket=self._name, Key=key)
            return File(key, found["ContentLength"], _unquoted(found.get("ETag", "")))

        try:
            return retrying(partial(self._request, "read", key, ask))
        except _Gone:
            return None

    def describe(self, file: File, **options: Any) -> Mapping[str, Any]:
        """All that a HEAD says of a listed file."""

        def ask(access: Access) -> Mapping[str, Any]:
            found = access.client.head_object(Bucket=self._name, Key=file.path, **options)
            if _unquoted(found.get("ETag", "")) != file.tag:
                raise self._refusal("read", file.path, 412, "")
            return found

        return retrying(partial(self._request, "read", file.path, ask))

    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        """One try at a range. The caller knows how far it got, so the caller retries."""
        headers = {"Range": f"bytes={start}-{end - 1}"}
        if file.tag and file.tag.isprintable() and not file.tag.startswith("W/"):
            headers["If-Match"] = f'"{file.tag}"'

        piece = _PIECE_BYTES * (2 if self.is_bound_by_decryption else 1)
        if file.size <= 4 * _PIECE_BYTES:  # Many more of these are read at once, each in a buffer.
            piece = _PIECE_BYTES // 4

        def ask(access: Access) -> Answer:
            stack.close()
            answer = stack.enter_context(access.get(file.path, headers))
            self._check(answer, file, start, end, access)
            return answer

        with self._explained("read", file.path), ExitStack() as stack:
            # Content-Encoding is part of the object: the listed size is that of the stored bytes.
            yield from self._request("read", file.path, ask).body(piece)

    def _check(self, answer: Answer, file: File, start: int, end: int, access: Access) -> None:
        status, headers = answer.status, answer.headers
        if status not in (200, 206):
            if self._note_region(access, headers):
                raise Interrupted(f"{self.identity} keeps naming another region: set AWS_REGION")
            code = _ERROR_CODE.search(next(answer.body(4096), b""))
            raise self._refusal("read", file.path, status, bytes(code[1]).decode() if code else "")
        # Some servers ignore If-Match or Range, so the answer has to prove both.
        if _unquoted(headers.get("etag", file.tag)) != file.tag:
            raise self._refusal("read", file.path, 412, "")
        span = headers.get("content-range") if status == 206 else f"bytes 0-{file.size - 1}/"
        if not (span or "").startswith(f"bytes {start}-{end - 1}/"):
            raise UpstreamError(
                f"{self.address(file.path)} came with another range than was asked for: "
                "check the server, and any proxy in front of it"
            )

    def _request(self, verb: str, key: str, send: Callable[[Access], T]) -> T:
        with self._explained(verb, key):
            access = self._connected()
        try:
            with self._explained(verb, key):
                return send(access)
        except _Silence:
            access.client.close()  # If this connection had gone stale, so have the other idle ones.
            raise
        except UpstreamDenied:
            # boto renews credentials that say when they expire, but not a rewritten file of keys.
            with self._explained(verb, key):
                if self._access is access and not access.is_outdated():
                    raise
                self._disconnect(access)
                return send(self._connected())

    def _connected(self) -> Access:
        with self._connecting:
            if self._access is None:
                self._access = connect(self._name, self._endpoint, self._region)
            self._anonymous = self._access.credentials is None
            return self._access

    def _disconnect(self, access: Access) -> None:
        with self._connecting:
            if self._access is access:
                self._access = None

    def _note_region(self, access: Access, headers: Mapping[str, str]) -> bool:
        """boto follows a bucket to its region for its own requests, but not for signed URLs."""
        region = headers.get("x-amz-bucket-region")
        signing_for = access.client.meta.region_name.replace("aws-global", "us-east-1")
        if not region or region == signing_for:
            return False
        self._region = region
        self._disconnect(access)
        return True

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        """Names the kind of fault alone: the libraries' own texts can hold a signed URL."""
        try:
            yield
        except botocore.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response.get("Error", {}).get("Code", "")
            if error.operation_name not in ("ListObjectsV2", "HeadObject"):
                raise UpstreamDenied(f"cannot get AWS credentials: {error}") from None
            raise self._refusal(verb, key, status, code) from None
        except _NETWORK_FAULTS as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UpstreamError(
                    f"the certificate of {self.identity} is not trusted for that host: "
                    "for a private CA, set AWS_CA_BUNDLE to its certificate file"
                ) from None
            if "WRONG_VERSION_NUMBER" in str(error):
                raise UpstreamError(f"{self.identity} does not speak TLS: use http://") from None
            cause = error if isinstance(error, NoAnswer) else type(error).__name__
            raise _Silence(
                f"cannot {verb} {self.address(key)}: no whole answer from {self.identity} "
                f"({cause}); check the endpoint and the network"
            ) from None
        except (botocore.exceptions.BotoCoreError, OSError, RuntimeError) as error:
            # RuntimeError is how boto says that renewed credentials had expired already.
            raise UpstreamDenied(
                f"cannot {verb} {self.address(key)}: {error}; check the AWS settings"
            ) from None

    def _refusal(self, verb: str, key: str, status: int, code: str) -> UpstreamError:
        what = f"cannot {verb} {self.address(key)}: S3 answered {status} {code:.64}".rstrip()
        if code in ("SignatureDoesNotMatch", "InvalidAccessKeyId"):
            return UpstreamDenied(f"{what}; check the access key and its secret")
        if status in (401, 403) or code in _BAD_CREDENTIALS:
            right = "s3:ListBucket" if verb == "list" else "s3:GetObject"
            return UpstreamDenied(
                f"{what}; no AWS credentials were found, so set some"
                if self._anonymous
                else f"{what}; check that the credentials are current and have {right} there"
            )
        if status == 404:
            return _Gone(f"{what}; it was deleted after it was listed, so try again")
        if status in (412, 416):
            return Changed(f"{self.address(key)} keeps changing: try again when the upload is done")
        if status >= 500 or status in (408, 429) or code == "RequestTimeout":
            return Interrupted(f"{what}; try again later")
        return UpstreamError(f"{what}; check the endpoint and the region")


def _lacking(page: Mapping[str, Any]) -> str | None:
    needed = ["NextContinuationToken" if page.get("IsTruncated") else "IsTruncated"]
    missing = [name for name in needed if name not in page]
    for item in page.get("Contents", ()):
        fields = ("Key", "Size", "ETag") if item.get("Size") else ("Key", "Size")
        missing += [name for name in fields if name not in item]
    return missing[0] if missing else None


def _unquoted(etag: str) -> str:
    return etag.replace('"', "")
