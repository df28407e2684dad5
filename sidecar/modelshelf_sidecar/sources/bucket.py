"""What S3, GCS and Azure have in common: keys, listed in pages and read in ranges."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ..contract.digest import digest
from ..contract.errors import UpstreamDenied
from ..contract.locations import BucketLocation
from .base import Checksum, Facts, File, Folder, RootMissing
from .http.faults import Gone
from .retry import Retries
from .tally import count_listing

T = TypeVar("T")
A = TypeVar("A")


class Page(NamedTuple):
    entries: list[File | Folder]
    next: str | None


class Bucket(ABC):
    """The paths of its files and folders are whole keys."""

    def __init__(self, location: BucketLocation, identity: str, retries: Retries) -> None:
        self._location, self._name = location, location.bucket
        self.retries = retries
        self.identity = identity  # It has the endpoint in it, if that is not the cloud's own.

    @property
    def described(self) -> str:
        """For messages, with an endpoint apart from the address."""
        scheme, name = self._location.scheme, self._name
        endpoint = self.identity.removeprefix(f"{scheme}://").removesuffix(name).rstrip("/")
        return f"{scheme}://{name}" + (f" at {endpoint}" if endpoint else "")

    def address(self, key: str) -> str:
        address = f"{self._location}/{key}" if key else str(self._location)
        return address if address.isprintable() else repr(address)

    def list(self, prefix: str, delimiter: str) -> Iterator[File | Folder]:
        def next_page(token: str | None) -> Page:
            count_listing()
            return self._page(prefix, delimiter, token)

        token = None
        while True:
            try:
                entries, token = self.retries.run(partial(next_page, token))
            except Gone:
                if token:
                    raise
                raise RootMissing(  # For a prefix that is not there, the answer is an empty page.
                    f"there is nothing at {self.address(prefix.rstrip('/'))}: "
                    f"check the address, and that the bucket {self.described} exists"
                ) from None
            yield from entries
            if not token:
                return

    def head(self, key: str) -> File | None:
        try:
            return self.retries.run(partial(self._head, key))
        except Gone:
            return None

    def content_key(self, file: File) -> str:
        hashed = self._content_hash(file)
        within = self.identity if hashed else f"{self.identity}/{file.path}"
        return digest(within, file.size, hashed or file.tag)

    def checksum(self, file: File) -> Checksum | None:
        return self.listed_checksum(file)

    @abstractmethod
    def listed_checksum(self, file: File) -> Checksum | None: ...

    @abstractmethod
    def get(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        """One try at a range. The caller knows how far it got, so the caller retries."""

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    def _page(self, prefix: str, delimiter: str, token: str | None) -> Page: ...

    @abstractmethod
    def _head(self, key: str) -> File | None: ...

    def _content_hash(self, file: File) -> str | None:
        """A hash of the content, if the tag has one that the store worked out itself."""
        return None


class SignedIn(Bucket, Generic[A]):
    """Looks for credentials at the first request, and again after a denial."""

    def __init__(self, location: BucketLocation, identity: str, retries: Retries) -> None:
        super().__init__(location, identity, retries)
        self._access: A | None = None
        self._connecting = threading.Lock()
        self._next_search = 0.0

    @abstractmethod
    def _connect(self) -> A: ...

    @abstractmethod
    def _explained(self, verb: str, key: str) -> AbstractContextManager[None]:
        """Turns its library's errors into ours, and leaves out what may be a secret."""

    def _request(self, verb: str, key: str, send: Callable[[A], T]) -> T:
        with self._explained(verb, key):
            access = self._connected()
        try:
            with self._explained(verb, key):
                return send(access)
        except UpstreamDenied:
            with self._explained(verb, key):
                if not self._give_up(access):
                    raise
                return send(self._connected())

    def _is_outdated(self, access: A) -> bool:
        """Whether it is known, without a request, that there are other credentials now."""
        return False

    def _may_find_others(self, access: A) -> bool:
        return True

    def _give_up(self, access: A) -> bool:
        """After a denial. Says whether the next request will have another session.

        Most denials are for a missing right. A search costs a request to a token service, or a
        wait for a metadata service that is not there, so it is not made for each.
        """
        with self._connecting:
            if self._access is not access:
                return True
            if not self._is_outdated(access):
                if time.monotonic() < self._next_search or not self._may_find_others(access):
                    return False
                self._next_search = time.monotonic() + self.retries.sign_in_pause
            self._access = None
            return True

    def _connected(self) -> A:
        with self._connecting:
            if self._access is None:
                self._access = self._connect()
            return self._access

    def _disconnect(self, access: A) -> None:
        with self._connecting:
            if self._access is access:
                self._access = None
