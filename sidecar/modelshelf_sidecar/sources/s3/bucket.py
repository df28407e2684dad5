"""The three S3 requests that a sidecar makes: a listing, a HEAD and a read."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import botocore.exceptions
import urllib3
from botocore.parsers import ResponseParserError
from botocore.utils import get_environ_proxies

from ...contract.errors import UpstreamDenied, UpstreamError
from ...contract.locations import BucketLocation, origin_of
from ..base import Changed, Checksum, Facts, File, Folder
from ..bucket import Page, SignedIn
from ..http.answer import Answer, NoAnswer
from ..http.client import piece_size, range_header
from ..http.faults import Silence, changed, check_span, silence
from ..retry import Interrupted, Retries
from . import checksums, settings
from .access import S3Session, configured_region, custom_endpoint
from .refusals import Refused, is_region

T = TypeVar("T")

# Any other is one that boto makes to get credentials.
_OPERATIONS = {
    *("ListObjectsV2", "HeadObject", "PutObject", "DeleteObject", "UploadPart", "CreateSession"),
    *(f"{step}MultipartUpload" for step in ("Create", "Complete", "Abort")),
}
_REGION_HEADER = "x-amz-bucket-region"
_RIGHTS = {"list": "s3:ListBucket", "write": "s3:PutObject"}
_NETWORK_FAULTS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    NoAnswer,
)


class S3Bucket(SignedIn[S3Session]):
    def __init__(self, name: str, endpoint: str | None, retries: Retries) -> None:
        identity = str(BucketLocation("s3", name, endpoint=custom_endpoint(endpoint)))
        super().__init__(BucketLocation("s3", name, endpoint=endpoint), identity, retries)
        self._region: str | None = None
        self._anonymous, self._is_directory = False, settings.is_directory_bucket(name)
        self._pays = settings.requester_pays()

    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        headers = range_header(start, end)
        if file.tag and file.tag.isprintable() and not file.tag.startswith("W/"):
            headers["If-Match"] = f'"{file.tag}"'

        def ask(access: S3Session) -> Answer:
            stack.close()
            answer = stack.enter_context(access.get(file.path, headers))
            self._check(answer, file, start, end, access)
            return answer

        with self._explained("read", file.path), ExitStack() as stack:
            # Content-Encoding is part of the object: the listed size is that of the stored bytes.
            yield from self._request("read", file.path, ask).body(piece_size(file.size))

    def listed_checksum(self, file: File) -> Checksum | None:
        return None if self._is_directory else checksums.from_etag(file)

    def checksum(self, file: File) -> Checksum | None:
        def describe(**options: Any) -> Mapping[str, Any]:
            found = self.retries.run(partial(self._describe, file.path, **options))
            if _unquoted(found.get("ETag", "")) != file.tag:
                raise changed(self.address(file.path))
            return found

        def first_part_size() -> int:
            try:
                return int(describe(PartNumber=1)["ContentLength"])
            except Changed:  # which is also how a store that knows no parts may answer
                describe()
                return 0

        head = describe(ChecksumMode="ENABLED")
        return checksums.from_head(file, head, first_part_size, has_md5=not self._is_directory)

    def facts(self) -> Facts:
        access, named = self._request("sign in to", "", lambda access: access), configured_region()
        endpoint = origin_of(access.client.meta.endpoint_url)
        region = access.region
        elsewhere = (
            f"the bucket is in {region}, and the settings say {named or 'no region'}: "
            f"set AWS_REGION={region}, which spares a redirect at each start"
        )
        return Facts(
            f"the bucket {self._name} on S3",
            f"{endpoint}, region {region}",
            access.identity,
            get_environ_proxies(endpoint).get(endpoint.partition(":")[0]),
            elsewhere if self._region and self._region != named else None,
        )

    def _content_hash(self, file: File) -> str | None:
        return file.tag if checksums.is_content_hash(file.tag) else None

    def _page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        optional = {"Delimiter": delimiter, "ContinuationToken": token}
        query: dict[str, Any] = {name: value for name, value in optional.items() if value}
        # A directory bucket lists only whole folders.
        query["Prefix"] = prefix[: prefix.rfind("/") + 1] if self._is_directory else prefix

        def ask(access: S3Session) -> Page:
            page = access.client.list_objects_v2(Bucket=self._name, **query)
            self._note_region(access, page["ResponseMetadata"]["HTTPHeaders"].get(_REGION_HEADER))
            if lacking := _lacking(page):
                raise UpstreamError(
                    f"{self.described} does not answer as S3, as its listing has no {lacking}: "
                    "check the endpoint"
                )
            folders = [Folder(folder["Prefix"]) for folder in page.get("CommonPrefixes", ())]
            files = [
                File(item["Key"], item["Size"], _unquoted(item.get("ETag", "")))
                for item in page.get("Contents", ())
            ]
            following = page["NextContinuationToken"] if page["IsTruncated"] else None
            entries: list[File | Folder] = [*folders, *files]
            if query["Prefix"] != prefix:
                entries = [entry for entry in entries if entry.path.startswith(prefix)]
            return Page(entries, following)

        return self._request("list", prefix, ask)

    def _head(self, key: str) -> File:
        found = self._describe(key)
        return File(key, found["ContentLength"], _unquoted(found.get("ETag", "")))

    def _describe(self, key: str, **options: Any) -> Mapping[str, Any]:
        return self._request(
            "read", key, lambda a: a.client.head_object(Bucket=self._name, Key=key, **options)
        )

    def _check(self, answer: Answer, file: File, start: int, end: int, access: S3Session) -> None:
        status, headers = answer.status, answer.headers
        if status not in (200, 206):
            refused = Refused.from_body(status, answer.start_of_body())
            if self._note_region(access, headers.get(_REGION_HEADER) or refused.region()):
                raise Interrupted(f"{self.described} keeps naming another region: set AWS_REGION")
            raise self._refusal("read", file.path, refused)
        if _unquoted(headers.get("etag", file.tag)) != file.tag:  # Some servers ignore If-Match.
            raise changed(self.address(file.path))
        check_span(answer, file, start, end, self.address(file.path))

    def _request(self, verb: str, key: str, send: Callable[[S3Session], T]) -> T:
        try:
            return super()._request(verb, key, send)
        except Silence:
            if access := self._access:  # If a connection had gone stale, so have the idle ones.
                access.client.close()
            raise

    def _connect(self, tries: int = 1) -> S3Session:
        access = S3Session(self._name, self._location.endpoint, self._region, self.retries, tries)
        self._anonymous = access.is_anonymous
        return access

    def _is_outdated(self, access: S3Session) -> bool:
        return access.is_outdated()

    def _may_find_others(self, access: S3Session) -> bool:
        return not (access.has_fixed_keys or settings.is_anonymous())

    def _note_region(self, access: S3Session, region: str | None) -> bool:
        """boto follows a bucket to its region for its own requests, but not for signed URLs."""
        if not region or region == access.region or not is_region(region):
            return False
        self._region = region
        self._disconnect(access)
        return True

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except botocore.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            fields: Any = error.response.get("Error", {})
            if error.operation_name not in _OPERATIONS:
                raise UpstreamDenied(f"cannot get AWS credentials: {error}") from None
            raise self._refusal(verb, key, Refused(status, fields)) from None
        except _NETWORK_FAULTS as error:
            what = f"cannot {verb} {self.address(key)}"
            raise silence(what, self.described, error, "AWS_CA_BUNDLE") from None
        except (botocore.exceptions.BotoCoreError, OSError, RuntimeError) as error:
            # RuntimeError is how boto says that renewed credentials had expired already.
            raise UpstreamDenied(
                f"cannot {verb} {self.address(key)}: {error}; check the AWS settings"
            ) from None

    def _refusal(self, verb: str, key: str, refused: Refused) -> UpstreamError:
        right = _RIGHTS.get(verb, "s3:GetObject")
        if settings.is_anonymous():
            remedy = "the bucket is not public, so unset awsAnonymousCredential"
        elif self._anonymous:
            remedy = "no AWS credentials were found, so set some"
        elif self._is_directory:
            remedy = "check that the credentials are current and have s3express:CreateSession there"
        else:
            remedy = f"check that the credentials are current and have {right} there"
            if not self._pays:  # S3 does not say when that is the cause.
                remedy += ", and set AWS_REQUEST_PAYER=requester if the bucket bills its users"
        return refused.as_error(f"cannot {verb} {self.address(key)}", remedy)


def _lacking(page: Mapping[str, Any]) -> str | None:
    needed = ["NextContinuationToken" if page.get("IsTruncated") else "IsTruncated"]
    missing = [name for name in needed if name not in page]
    for item in page.get("Contents", ()):
        fields = ("Key", "Size", "ETag") if item.get("Size") else ("Key", "Size")
        missing += [name for name in fields if name not in item]
    return missing[0] if missing else None


def _unquoted(etag: str) -> str:
    return etag.replace('"', "")
