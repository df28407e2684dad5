"""A bucket's keys, seen as folders and files."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from .base import Checksum, Facts, File, Folder, RemoteSource
from .bucket import Bucket
from .retry import Retries

# Keys that consoles and Hadoop write to stand for a folder.
_FOLDER_MARKERS = ("/", "_$folder$")


@dataclass(frozen=True)
class ObjectSource(RemoteSource):
    lists_flat = True

    bucket: Bucket
    path: str

    def __str__(self) -> str:
        return self.bucket.address(self.path)

    @property
    def key(self) -> str:
        return f"{self.bucket.identity}/{self.path}".removesuffix("/")

    @property
    def host(self) -> str:
        return self.bucket.identity

    @property
    def retries(self) -> Retries:
        return self.bucket.retries

    @property
    def if_missing(self) -> str:
        return f"check the prefix, and that the bucket {self.bucket.described} exists"

    @property
    def _prefix(self) -> str:
        # The slash keeps `m-large` out of `m`.
        return f"{self.path}/" if self.path else ""

    def child(self, path: str) -> "ObjectSource":
        return ObjectSource(self.bucket, self._prefix + path)

    def parent(self) -> "ObjectSource":
        return ObjectSource(self.bucket, self.path.rpartition("/")[0])

    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        return self._list(prefix, delimiter="/")

    def walk(self) -> Iterator[File]:
        return (entry for entry in self._list("", delimiter="") if isinstance(entry, File))

    def as_file(self) -> File | None:
        file = self.bucket.head(self.path) if self.path else None
        return file and file._replace(path=self.path.rpartition("/")[2])

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        return self.bucket.get(self._in_bucket(file), start, end)

    def content_key(self, file: File) -> str:
        return self.bucket.content_key(self._in_bucket(file))

    def listed_checksum(self, file: File) -> Checksum | None:
        return self.bucket.listed_checksum(file)

    def checksum(self, file: File) -> Checksum | None:
        return self.bucket.checksum(self._in_bucket(file))

    def facts(self) -> Facts:
        facts = self.bucket.facts()
        return facts._replace(kind=f"{self.path!r} in {facts.kind}") if self.path else facts

    def _in_bucket(self, file: File) -> File:
        return file._replace(path=self._prefix + file.path)

    def _list(self, prefix: str, delimiter: str) -> Iterator[File | Folder]:
        for entry in self.bucket.list(self._prefix + prefix, delimiter):
            path = entry.path.removeprefix(self._prefix)
            if isinstance(entry, Folder):
                yield Folder(path.removesuffix("/"))
            elif not entry.path.endswith(_FOLDER_MARKERS):
                yield entry._replace(path=path)
