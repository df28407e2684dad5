"""Google Cloud Storage. Google's library signs in and lists, and our client reads."""

import base64
import json
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import quote

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption

from ..checksums.hashing import Method
from ..contract.errors import UpstreamDenied, UpstreamError
from ..contract.locations import BucketLocation
from .base import Access, Checksum, Facts, File, Folder
from .bucket import Page, SignedIn
from .http import client
from .http.connections import CONNECT_SECONDS
from .http.faults import changed, check_span, in_its_words, refusal, silence
from .retry import Interrupted, Retries

_RIGHTS = {"list": "storage.objects.list", "write": "the role Storage Object User"}
_FIELDS = "items(name,size,generation,crc32c,md5Hash,contentEncoding),prefixes,nextPageToken"


class Session:
    def __init__(self, emulator: str | None, scope: str, stall_seconds: float) -> None:
        self.one_try = {"timeout": (CONNECT_SECONDS, stall_seconds), "retry": None}
        self._stall_seconds = stall_seconds
        # For its traces the library would ask about the bucket, which read access does not allow.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        self.credentials = _credentials(emulator, scope)
        self.is_anonymous = isinstance(self.credentials, AnonymousCredentials)
        options = {"api_endpoint": emulator} if emulator else None
        self.client = storage.Client(None, self.credentials, client_options=options)
        self._renewing = threading.Lock()

    def request(self, url: str, address: str) -> client.Request:
        headers: dict[str, str] = {}
        with self._renewing:
            self.credentials.before_request(
                partial(Request(), timeout=self._stall_seconds), "GET", url, headers
            )
        return client.Request(url, address, headers, self._stall_seconds)


class GcsBucket(SignedIn[Session]):
    """A file's tag is its generation, its CRC32C and its MD5."""

    _scope = "read_only"

    def __init__(self, name: str, retries: Retries) -> None:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").strip().rstrip("/")
        self._emulator = (
            (emulator if "://" in emulator else f"http://{emulator}") if emulator else None
        )
        identity = str(BucketLocation("gs", name, endpoint=self._emulator))
        super().__init__(BucketLocation("gs", name), identity, retries)

    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        address, generation = self.address(file.path), _generation(file)
        # Else GCS inflates what was stored as gzip, and leaves no way to tell if it is whole.
        headers = (
            {"Accept-Encoding": "gzip"} if not file.is_sized else client.range_header(start, end)
        )

        def request(session: Session) -> client.Request:
            place = f"b/{self._name}/o/{quote(file.path, safe='')}"
            query = f"alt=media&ifGenerationMatch={generation}"
            url = f"{session.client.api_endpoint}/download/storage/v1/{place}?{query}"
            return session.request(url, address)

        with client.get(self._request("read", file.path, request), headers) as (answer, _):
            if answer.status not in (200, 206):
                raise self._refusal("read", file.path, answer.status, answer.start_of_body())
            if answer.headers.get("x-goog-generation", generation) != generation:
                raise changed(address)
            if file.is_sized:
                check_span(answer, file, start, end, address)
            pieces = answer.body(client.piece_size(file.size))
            yield from pieces if file.is_sized else client.inflated(pieces, address)

    def listed_checksum(self, file: File) -> Checksum | None:
        crc = file.tag.split(" ")[1]
        return Checksum(Method("crc32c"), crc, "GCS checksum", certain=True) if crc else None

    def checksum(self, file: File) -> Checksum | None:
        """A listing leaves out the hashes of an object that is under a customer's key."""
        if listed := self.listed_checksum(file):
            return listed
        found = self.head(file.path)
        if not found or _generation(found) != _generation(file):
            raise changed(self.address(file.path))
        return self.listed_checksum(found)

    def facts(self) -> Facts:
        session = self._request("sign in to", "", lambda session: session)
        account = getattr(session.credentials, "service_account_email", None)
        identity = (
            f"the service account {account}" if account else "Application Default Credentials"
        )
        endpoint = session.client.api_endpoint
        return Facts(
            f"the bucket {self._name} on Google Cloud Storage",
            endpoint,
            "none: no credentials were found" if session.is_anonymous else identity,
            client.proxy_for(endpoint),
        )

    def _content_hash(self, file: File) -> str | None:
        _, crc, md5 = file.tag.split(" ")
        return crc + md5 if md5 else None

    def _page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        def ask(session: Session) -> Page:
            listing = session.client.list_blobs(
                self._name,
                prefix=prefix,
                delimiter=delimiter or None,
                page_token=token,
                fields=_FIELDS,
                **session.one_try,
            )
            files = list(map(_file, page := next(listing.pages)))
            return Page([*map(Folder, page.prefixes), *files], listing.next_page_token)

        return self._request("list", prefix, ask)

    def _head(self, key: str) -> File | None:
        def ask(session: Session) -> File | None:
            blob = session.client.bucket(self._name).get_blob(key, **session.one_try)
            return blob and _file(blob)

        return self._request("read", key, ask)

    def _connect(self) -> Session:
        return Session(self._emulator, self._scope, self.retries.stall_seconds)

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        what = f"cannot {verb} {self.address(key)}"
        try:
            yield
        except GoogleAPICallError as error:
            body = getattr(error.response, "content", b"")
            raise self._refusal(verb, key, int(error.code or 500), body) from None
        except (requests.RequestException, TransportError, RetryError, DataCorruption) as error:
            raise silence(what, self.described, error) from None
        except GoogleAuthError as error:
            if self._access and self._access.is_anonymous:  # The library tries to renew even those.
                raise self._refusal(verb, key, 401) from None
            raise UpstreamDenied(
                f"{what}: {error.args[0]!s:.300}; check GOOGLE_APPLICATION_CREDENTIALS, "
                "or run `gcloud auth application-default login`"
            ) from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise Interrupted(f"{what}: the answer is not GCS's; check the endpoint") from None

    def _refusal(self, verb: str, key: str, status: int, body: bytes = b"") -> UpstreamError:
        right = _RIGHTS.get(verb, "storage.objects.get")
        return refusal(
            f"cannot {verb} {self.address(key)}: GCS answered {status}{_explanation(body)}",
            status,
            "no Google credentials were found, so set GOOGLE_APPLICATION_CREDENTIALS"
            if self._access and self._access.is_anonymous
            else f"check that the credentials are current and have {right} there",
            "check the bucket's name, and that it needs no billing project and no key of your own",
        )


def _credentials(emulator: str | None, scope: str) -> Credentials:
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    try:
        if named or not emulator:
            scopes = [f"https://www.googleapis.com/auth/devstorage.{scope}"]
            found: Credentials = google.auth.default(scopes)[0]
            return found
    except DefaultCredentialsError:
        if named:
            raise
    return AnonymousCredentials()


def _explanation(body: bytes) -> str:
    """The API explains a refusal in JSON, and a download in plain text."""
    with suppress(ValueError, LookupError, TypeError):
        return in_its_words(json.loads(body)["error"]["message"])
    return "" if body.lstrip()[:1] in b"<{" else in_its_words(body.decode(errors="replace"))


def _generation(file: File) -> str:
    return file.tag.partition(" ")[0]


def _file(blob: storage.Blob) -> File:
    if blob.content_encoding == "gzip" and blob.size:  # as `gcloud storage cp -Z` stores it
        return File(blob.name, 0, f"{blob.generation}  ", Access.UNSIZED)
    crc, md5 = (base64.b64decode(hashed or "").hex() for hashed in (blob.crc32c, blob.md5_hash))
    return File(blob.name, int(blob.size), f"{blob.generation} {crc} {md5}")
