"""A container of blobs. Microsoft's library signs in and lists, and our client reads."""

import binascii
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from azure.core.exceptions import (
    AzureError,
    ClientAuthenticationError,
    DecodeError,
    HttpResponseError,
)
from azure.storage.blob import BlobPrefix, BlobProperties

from ...checksums.hashing import MD5
from ...contract.errors import UpstreamDenied, UpstreamError
from ...contract.locations import BucketLocation
from ..base import Checksum, Facts, File, Folder
from ..bucket import Page, SignedIn
from ..http import client
from ..http.faults import changed, check_span, refusal, silence
from ..retry import Retries
from .access import Place, Session, endpoint

_PAGE_SIZE = 1000


class AzureContainer(SignedIn[Session]):
    """A file's tag is its ETag, and its MD5 if its uploader gave one."""

    def __init__(self, name: str, retries: Retries, account_url: str | None = None) -> None:
        self._place = Place(name, account_url)
        self._endpoint = endpoint(self._place)
        identity = str(BucketLocation("az", name, endpoint=self._endpoint))
        super().__init__(BucketLocation("az", name), identity, retries)

    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        address, etag = self.address(file.path), file.tag.partition(" ")[0]
        headers = client.range_header(start, end) | {"If-Match": f'"{etag}"'}
        request = self._request("read", file.path, lambda s: s.request(file.path, address))
        with client.get(request, headers) as (answer, _):
            if answer.status not in (200, 206):
                code = answer.headers.get("x-ms-error-code", "")
                raise self._refusal("read", file.path, answer.status, code)
            if answer.headers.get("etag", etag).strip('"') != etag:
                raise changed(address)
            check_span(answer, file, start, end, address)
            yield from answer.body(client.piece_size(file.size))

    def listed_checksum(self, file: File) -> Checksum | None:
        md5 = file.tag.partition(" ")[2]  # Azure keeps it unchecked for a blob made of blocks.
        return Checksum(MD5, md5, "Content-MD5", certain=False) if md5 else None

    def facts(self) -> Facts:
        return Facts(
            f"the container {self._name} on Azure Blob Storage",
            self._endpoint,
            self._request("sign in to", "", lambda session: session.identity),
            client.proxy_for(self._endpoint),
        )

    def _page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        def ask(session: Session) -> Page:
            lister = session.client.walk_blobs if delimiter else session.client.list_blobs
            pages: Any = lister(prefix, ["metadata"], results_per_page=_PAGE_SIZE).by_page(token)
            found = [Folder(b.name) if isinstance(b, BlobPrefix) else _file(b) for b in next(pages)]
            return Page(list(filter(None, found)), pages.continuation_token)

        return self._request("list", prefix, ask)

    def _head(self, key: str) -> File | None:
        return self._request(
            "read", key, lambda s: _file(s.client.get_blob_client(key).get_blob_properties())
        )

    def _connect(self) -> Session:
        return Session(self._place, self.retries)

    def _may_find_others(self, access: Session) -> bool:
        return access.is_anonymous  # A token is renewed anyway, and the variables cannot change.

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        what = f"cannot {verb} {self.address(key)}"
        try:
            yield
        except binascii.Error:
            raise UpstreamDenied(
                f"{what}: the account's key is not Base64; copy it again"
            ) from None
        except (DecodeError, ValueError, TypeError, AttributeError):
            raise UpstreamError(f"{what}: the answer is not Azure's; check the endpoint") from None
        except AzureError as error:
            if isinstance(error, HttpResponseError) and (error.status_code or 0) >= 300:
                code = getattr(error, "error_code", None)
                code = getattr(code, "value", code) or ""
                raise self._refusal(verb, key, error.status_code or 0, code) from None
            if isinstance(error, ClientAuthenticationError):
                cause = re.search(r"AADSTS\d+|$", str(error))
                raise UpstreamDenied(
                    f"{what}: Entra ID gave no token {cause and cause[0]}".rstrip()
                    + "; check the AZURE_ variables of the identity, or run `az login`"
                ) from None
            raise silence(what, self._endpoint, error) from None

    def _refusal(self, verb: str, key: str, status: int, code: str) -> UpstreamError:
        anonymous = self._access and self._access.is_anonymous
        # Without credentials, a private container looks as if it did not exist.
        hidden = anonymous and code in ("ResourceNotFound", "PublicAccessNotPermitted")
        may, role = ("write", "Contributor") if verb == "write" else ("read and list", "Reader")
        is_leased = code.startswith("Lease")  # Its 412 is not for a condition of ours.
        return refusal(
            f"cannot {verb} {self.address(key)}: Azure answered {status} {code:.64}".rstrip(),
            403 if hidden else 409 if is_leased else status,
            "no Azure credentials were found, so set AZURE_STORAGE_KEY or run `az login`"
            if anonymous
            else f"check that the key or SAS token is current and may {may}, "
            f"or that the identity has the role Storage Blob Data {role}",
            "check the container's name, and that the blob is not archived, leased or immutable",
        )


def _file(blob: BlobProperties) -> File | None:
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if (marks.get("hdi_isfolder") or "").lower() == "true":
        return None
    etag, md5 = blob.etag.strip('"'), bytes(blob.content_settings.content_md5 or b"").hex()
    return File(blob.name, blob.size, f"{etag} {md5}")
