"""The three requests that we make of the Hub, and what their failures mean."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urljoin

import msgspec

from ...contract.errors import BadRequest, InvalidModel, UpstreamDenied, UpstreamError
from ...contract.locations import HubLocation, WebLocation, origin_of, parse_location
from ..base import MAX_FILES, Access, Changed, File
from ..http import client
from ..http.answer import Answer
from ..http.faults import check_span, refusal
from ..retry import Retries
from ..tally import count_listing

T = TypeVar("T")

_MAX_ANSWER_BYTES = 64 << 20
_MAX_PAGES = 10_000
_TOKEN_VARIABLES = "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HASH = re.compile(r"git:[0-9a-f]{40}|sha256:[0-9a-f]{64}")
_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next')


class _Info(msgspec.Struct):
    sha: str


class _Stored(msgspec.Struct):
    oid: str
    size: int


class _Entry(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0
    lfs: _Stored | None = None


class Repo:
    """A file's tag is the hash of its content."""

    def __init__(self, location: HubLocation, retries: Retries) -> None:
        self._location, self.retries = location, retries
        self.endpoint = _endpoint()
        self.access = Access.RANGES  # until a mirror has ignored one

    def commit(self) -> str:
        """Where the revision is now. Raises Gone if there is no such repo or revision."""
        if _COMMIT.fullmatch(revision := self._location.revision):
            return revision
        url = self._api(f"revision/{quote(revision, safe='')}")
        return self.retries.run(partial(self._json, url, _Info))[0].sha

    def files(self, commit: str) -> list[File]:
        url: str | None = self._api(f"tree/{quote(commit, safe='')}?recursive=true")
        files: list[File] = []
        for _ in range(_MAX_PAGES):
            if not url or len(files) > MAX_FILES:
                break
            entries, url = self.retries.run(partial(self._json, url, list[_Entry]))
            files += (self._file(entry, commit) for entry in entries if entry.type == "file")
        if url:
            raise InvalidModel(
                f"{self._location} has over {MAX_FILES:,} files, the most that a model may have"
            )
        return files

    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        repo, address = self._location.repo, f"{file.path!r} of {self._location}"
        url = f"{self.endpoint}/{repo}/resolve/{quote(file.commit)}/{quote(file.path)}"
        request, is_part = self._request(url, address, "resolvers"), end - start < file.size
        headers = client.range_header(start, end) if is_part else {}
        with client.get(request, headers, shortcut=is_part) as (answer, _):
            self._check_status(answer, address)
            pieces = answer.body(client.piece_size(file.size))
            if not (is_part and answer.status == 200):
                check_span(answer, file, start, end, address)
                yield from pieces
                return
            self.access = Access.WHOLE
            if start and file.access is Access.RANGES:  # A new listing has it read in one piece.
                raise Changed(f"{self.endpoint} sends no ranges of {address}: try again")
            yield from _span_of(pieces, start, end)

    def _api(self, rest: str) -> str:
        return f"{self.endpoint}/api/models/{self._location.repo}/{rest}"

    def _request(self, url: str, address: str, quota: str) -> client.Request:
        secret, _ = token()
        ours = secret and origin_of(url) == origin_of(self.endpoint)  # A next page may be anywhere.
        stall = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "").strip()
        return client.Request(
            url,
            address,
            {"Authorization": f"Bearer {secret}"} if ours else {},
            int(stall) if re.fullmatch("[1-9][0-9]{0,5}", stall) else self.retries.stall_seconds,
            quota=quota,
        )

    def _json(self, url: str, shape: type[T]) -> tuple[T, str | None]:
        """Also gives the next page's address."""
        count_listing()
        with client.get(self._request(url, str(self._location), "api"), {}) as (answer, reached):
            self._check_status(answer, str(self._location))
            body = bytearray()
            for piece in answer.body(client.PIECE_BYTES):
                body += piece
                if len(body) > _MAX_ANSWER_BYTES:
                    break
        link = _NEXT_PAGE.search(answer.headers.get("link", ""))
        try:
            return msgspec.json.decode(body, type=shape), link and urljoin(reached, link[1])
        except (msgspec.DecodeError, ValueError):
            raise self._not_the_hub() from None

    def _file(self, entry: _Entry, commit: str) -> File:
        tag = f"sha256:{entry.lfs.oid}" if entry.lfs else f"git:{entry.oid}"
        if not _HASH.fullmatch(tag):  # The Hub hides a gated repo's hashes behind asterisks.
            raise self._gated() if "*" in tag else self._not_the_hub()
        return File(entry.path, (entry.lfs or entry).size, tag, commit=commit)

    def _check_status(self, answer: Answer, address: str) -> None:
        if answer.status in (200, 206):
            return
        code = answer.headers.get("x-error-code", "")
        what = f"cannot read {address}: the Hub answered {answer.status} {code:.64}".rstrip()
        if code == "GatedRepo":
            raise self._gated()
        raise refusal(
            what,
            answer.status,
            "check the repo's name, and that the token is current and may read it"
            if token()[0]
            else "check the repo's name, and set HF_TOKEN if it is private",
            "check the address and HF_ENDPOINT",
        )

    def _gated(self) -> UpstreamDenied:
        return UpstreamDenied(
            f"{self._location} is gated: ask for access at {self.endpoint}/{self._location.repo}, "
            "and set HF_TOKEN to a token of that account which may read gated repos"
        )

    def _not_the_hub(self) -> UpstreamError:
        return UpstreamError(f"{self.endpoint} does not answer as the Hub: check HF_ENDPOINT")


def token() -> tuple[str, str]:
    """The token, and where it is from. It is read each time, so a new one needs no restart."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    named = ((os.environ.get(name, "").strip(), name) for name in _TOKEN_VARIABLES)
    found, origin = next((pair for pair in named if pair[0]), ("", ""))
    shy = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
    if not found and not shy:
        origin = os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")
        with suppress(OSError):
            found = Path(origin).read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch("[!-~]*", found):
        raise UpstreamDenied(f"{origin} does not hold one token: copy it again")
    return found, origin


def _span_of(pieces: Iterable[memoryview], start: int, end: int) -> Iterator[memoryview]:
    at = 0
    for piece in pieces:
        if wanted := piece[max(start - at, 0) : end - at]:
            yield wanted
        if (at := at + len(piece)) >= end:
            return


def _endpoint() -> str:
    named = os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co"
    with suppress(BadRequest):
        if isinstance(place := parse_location(named), WebLocation):
            return (place.origin + place.path).rstrip("/")
    raise BadRequest("HF_ENDPOINT is not a web address: write it like https://huggingface.co")
