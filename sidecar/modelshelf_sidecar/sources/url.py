"""One file at an http:// or https:// address."""

import re
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from email.message import Message
from urllib.parse import unquote, urlsplit

from .. import formats
from ..contract.digest import digest
from ..contract.errors import InvalidModel, UpstreamError
from ..contract.locations import WebLocation
from .base import Access, Facts, File, Folder, RemoteSource
from .http import client
from .http.answer import Answer
from .http.faults import Gone, changed, check_span, refusal
from .retry import Retries
from .tally import count_listing

_ENCODINGS = {"gzip", "x-gzip", "deflate"}
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<|$)")
_NO_VALIDATOR = "no validator"


@dataclass
class _Known:
    # Stands in for an ETag where the server gives none, so that a refresh fetches again.
    refreshed_ns: int = 0
    redirects: bool = False


@dataclass(frozen=True)
class UrlSource(RemoteSource):
    """It has no neighbours, so it stands for its own folder too."""

    has_versions = False

    location: WebLocation
    _retries: Retries
    _known: _Known = field(default_factory=_Known, compare=False)

    def __str__(self) -> str:
        return str(self.location)

    @property
    def key(self) -> str:
        return self.location.identity

    @property
    def host(self) -> str:
        return self.location.origin

    @property
    def retries(self) -> Retries:
        return self._retries

    @property
    def if_missing(self) -> str:
        return "check the address, which must be that of one file or archive"

    def child(self, path: str) -> "UrlSource":
        return replace(self)

    def parent(self) -> "UrlSource":
        return replace(self)

    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        return iter(())

    def walk(self) -> Iterator[File]:
        return iter(())

    def as_file(self) -> File | None:
        try:
            return self.retries.run(self._probe)
        except Gone:
            return None

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        ranged = file.access is Access.RANGES
        headers = client.range_header(start, end) if ranged else {}
        shortcut = ranged and end - start < file.size and self._known.redirects
        with client.get(self._request, headers, shortcut) as (answer, _):
            self._check_status(answer)
            size, encoded = _size(answer), self._is_encoded(answer)
            resized = file.is_sized and (encoded or size not in (None, file.size))
            if resized or _validator(answer) != file.tag.partition(_NO_VALIDATOR)[0]:
                raise changed(self)
            if ranged:
                check_span(answer, file, start, end, self)
            pieces = answer.body(client.piece_size(file.size))
            yield from client.inflated(pieces, str(self)) if encoded else pieces

    def content_key(self, file: File) -> str:
        return digest(self.key, file.size, file.tag)

    def assume_changed(self) -> None:
        self._known.refreshed_ns = time.time_ns()

    def facts(self) -> Facts:
        identity = "none but what the address's query holds" if self.location.query else "none"
        identity = "the login in the address" if self.location.login else identity
        return Facts("one file on a web server", self.host, identity, client.proxy_for(self.host))

    @property
    def _request(self) -> client.Request:
        basic = client.basic_auth(unquote(self.location.login))
        return client.Request(self.location.url, str(self), basic, self.retries.stall_seconds)

    def _probe(self) -> File:
        """A GET, since a signed address allows no other method, and not every server has HEAD."""
        count_listing()
        with client.get(self._request, client.range_header(0, 64)) as (answer, url):
            self._known.redirects = url != self.location.url
            if answer.status == 416:  # It has no first byte.
                return File(self._name(answer, url), 0, "")
            self._check_status(answer)
            name, validator = self._name(answer, url), _validator(answer)
            encoded = self._is_encoded(answer)
            is_html = answer.headers.get("content-type", "").lower().startswith("text/html")
            if is_html and (encoded or _PAGE_START.match(answer.start_of_body(64))):
                raise InvalidModel(
                    f"{self} is a web page, such as a login or a preview: give the address of "
                    "the file itself, or hf://org/repo for a model on the Hub"
                )
            if answer.status == 206 and not is_html:
                answer.start_of_body(64)  # so that the connection can stay
        tag = validator or f"{_NO_VALIDATOR} {self._known.refreshed_ns}"
        if encoded or (size := _size(answer)) is None:
            return File(name, 0, tag, Access.UNSIZED)
        # Without a strong validator, two ranges could come from two files.
        in_ranges = answer.status == 206 and validator and not validator.startswith("W/")
        return File(name, size, tag, Access.RANGES if in_ranges else Access.WHOLE)

    def _name(self, answer: Answer, reached: str) -> str:
        """A name with a model's suffix if one can be found, since that tells the format."""
        disposition = Message()
        disposition["Content-Disposition"] = answer.headers.get("content-disposition", "")
        paths = unquote(self.location.path), disposition.get_filename(""), urlsplit(reached).path
        names = [re.split(r"[/\\]", path.rstrip("/"))[-1] for path in paths]
        return next(filter(formats.model_stem, names), names[0].lstrip(".") or "model")

    def _is_encoded(self, answer: Answer) -> bool:
        encoding = answer.headers.get("content-encoding", "").lower() or "identity"
        if encoding not in {"identity", *_ENCODINGS}:
            raise UpstreamError(
                f"{self} comes with the Content-Encoding {encoding!r:.40}, though none was asked "
                "for: serve it plain, or as gzip"
            )
        return encoding in _ENCODINGS

    def _check_status(self, answer: Answer) -> None:
        if answer.status not in (200, 206):
            raise refusal(
                f"cannot read {self}: the server answered {answer.status}",
                answer.status,
                "check the login in the address, or renew its signature",
                "check the address, and that its signature has not expired",
            )


def _validator(answer: Answer) -> str:
    return answer.headers.get("etag") or answer.headers.get("last-modified", "")


def _size(answer: Answer) -> int | None:
    """The size of the whole file, also where the answer is a range of it."""
    field = "content-range" if answer.status == 206 else "content-length"
    size = answer.headers.get(field, "").rpartition("/")[2]
    return int(size) if re.fullmatch(r"[0-9]{1,18}", size) else None
