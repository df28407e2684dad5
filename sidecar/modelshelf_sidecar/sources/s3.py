"""S3 keys, seen as folders and files."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

from ..contract.digest import digest
from . import s3_checksums
from .base import Checksum, File, Folder, RemoteSource
from .s3_bucket import Bucket

# Keys that consoles and Hadoop write to stand for a folder.
_FOLDER_MARKERS = ("/", "_$folder$")
# Servers in front of a plain filesystem make ETags from a file's time, or of zeros. Two keys
# can have one of those and differ.
_CONTENT_ETAG = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")


@dataclass(frozen=True)
class S3Source(RemoteSource):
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
    def prefers_few_reads(self) -> bool:
        return self.bucket.is_bound_by_decryption

    @property
    def _prefix(self) -> str:
        # The slash keeps `m-large` out of `m`.
        return f"{self.path}/" if self.path else ""

    def child(self, path: str) -> "S3Source":
        return S3Source(self.bucket, self._prefix + path)

    def parent(self) -> "S3Source":
        return S3Source(self.bucket, self.path.rpartition("/")[0])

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
        hashed = _CONTENT_ETAG.fullmatch(file.tag)
        within = self.bucket.identity if hashed else self.child(file.path).key
        return digest(within, file.size, file.tag)

    def listed_checksum(self, file: File) -> Checksum | None:
        return s3_checksums.from_etag(file)

    def checksum(self, file: File) -> Checksum | None:
        describe = partial(self.bucket.describe, self._in_bucket(file))
        return s3_checksums.from_head(
            file, describe(ChecksumMode="ENABLED"), lambda: describe(PartNumber=1)["ContentLength"]
        )

    def _in_bucket(self, file: File) -> File:
        return file._replace(path=self._prefix + file.path)

    def _list(self, prefix: str, delimiter: str) -> Iterator[File | Folder]:
        for entry in self.bucket.list(self._prefix + prefix, delimiter):
            path = entry.path.removeprefix(self._prefix)
            if isinstance(entry, Folder):
                yield Folder(path.removesuffix("/"))
            elif not entry.path.endswith(_FOLDER_MARKERS):
                yield entry._replace(path=path)
