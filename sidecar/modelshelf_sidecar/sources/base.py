"""What every source can do: list and read."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import NamedTuple, Self

from ..contract.errors import UpstreamError
from ..hashing import Method


class File(NamedTuple):
    path: str  # relative to the source that listed it
    size: int
    tag: str  # changes with the content: an ETag, or its like


class Folder(NamedTuple):
    path: str


class Checksum(NamedTuple):
    method: Method
    digest: str  # in hexadecimal
    origin: str  # what the status calls it
    certain: bool  # False if a good file can differ from it


class Interrupted(UpstreamError):
    """A fault that may pass, so worth another try."""


class Changed(UpstreamError):
    """A file is no longer what its listing said."""


class Source(ABC):
    """A folder or file where models live. Its I/O blocks, so it runs in threads.

    A place that does not exist lists as empty. `str()` gives its address, for messages.
    """

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal for two sources just when they are the same place. A child's is key/name."""

    @property
    def host(self) -> str:
        """Equal for the sources that would stall together."""
        return ""

    @property
    def prefers_few_reads(self) -> bool:
        """True if reading many ranges at once would only make threads fight for the GIL."""
        return False

    @abstractmethod
    def child(self, path: str) -> Self: ...

    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        """What lies directly in this folder, if its name starts with `prefix`."""

    @abstractmethod
    def walk(self) -> Iterator[File]:
        """Every file below this folder. Lazy, so that stopping early saves requests."""

    @abstractmethod
    def as_file(self) -> File | None:
        """This source as its parent would list it, if it is a file."""

    @abstractmethod
    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        """Exactly these bytes of a listed file, in pieces; else Interrupted or Changed.

        A piece may be overwritten by the next.
        """


class RemoteSource(Source):
    @abstractmethod
    def content_key(self, file: File) -> str:
        """Equal for two files only when their bytes are known to be equal."""

    def listed_checksum(self, file: File) -> Checksum | None:
        """What the listing itself suggests. It takes no request."""
        return None

    def checksum(self, file: File) -> Checksum | None:
        """The best that the store has for a listed file."""
        return None
