"""What every source can do: list and read."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from enum import Enum, auto
from typing import NamedTuple, Self

from ..checksums.hashing import Method
from ..contract.errors import ModelNotFound, UpstreamError
from .retry import USUAL_RETRIES, Retries

MAX_FILES = 100_000  # in one model


class Access(Enum):
    RANGES = auto()
    WHOLE = auto()  # only from its start to its end
    UNSIZED = auto()  # the same, and its size shows only then


class File(NamedTuple):
    path: str  # relative to the source that listed it
    size: int
    tag: str  # changes with the content: an ETag, or its like
    access: Access = Access.RANGES
    commit: str = ""  # where to read it, in a source that has a history

    @property
    def is_sized(self) -> bool:
        return self.access is not Access.UNSIZED

    @property
    def is_empty(self) -> bool:
        return not self.size and self.is_sized


class Folder(NamedTuple):
    path: str


class Checksum(NamedTuple):
    method: Method
    digest: str  # in hexadecimal
    origin: str  # what the status calls it
    certain: bool  # False if a good file can differ from it


class Facts(NamedTuple):
    """How a source is reached, for `modelshelf check`. They hold no secret."""

    kind: str
    endpoint: str | None
    identity: str
    proxy: str | None = None
    warning: str | None = None


class RootMissing(ModelNotFound):
    """A configured address holds nothing. That may be a typo or an outage, never a deletion."""


class Changed(UpstreamError):
    """A file is no longer what its listing said."""


class Source(ABC):
    """A folder or file where models live. Its I/O blocks, so it runs in threads.

    A folder that does not exist lists as empty. `str()` gives its address, for messages.
    """

    has_versions = True  # If False, all that it lists is one model, whatever its folders' names.
    lists_flat = False  # If True, `walk` gives a thousand files a request, whatever their folders.
    takes_uploads = True  # If False, a version appears whole, and needs no ready file.

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal for two sources just when they are the same place. A child's is key/name."""

    @property
    def host(self) -> str:
        """Equal for the sources that would stall together."""
        return ""

    @property
    def retries(self) -> Retries:
        return USUAL_RETRIES

    @property
    def keeps_history(self) -> bool:
        """If False, nothing tells which versions were the latest before."""
        return True

    @property
    def latest_is(self) -> str:
        """What names the latest version here, for messages."""
        return "LATEST"

    @property
    @abstractmethod
    def if_missing(self) -> str:
        """What to check when there is nothing here."""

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

        A piece may be overwritten by the next. A file without ranges always comes whole.
        """

    @abstractmethod
    def facts(self) -> Facts: ...

    def read_start(self, file: File, size: int) -> bytes:
        """The first bytes of a listed file, with retries."""

        def read() -> bytes:
            start = b""
            with closing(self.read(file, 0, min(size, file.size))) as pieces:
                for piece in pieces:
                    start += piece
                    if len(start) > size:  # A file without ranges comes whole.
                        break
            return start[:size]

        return b"" if file.is_empty else self.retries.run(read)

    def overview(self) -> Iterator[File]:
        """Of a repository: files below it, of which some change whenever their model does."""
        return self.walk()

    def as_swept(self, files: list[File]) -> Self:
        """Of a model that does not list flat: one that starts from its part of an overview."""
        return self

    def usual_choice(self, paths: list[str]) -> list[str]:
        """The files to take when the user has not said which."""
        return paths

    def assume_changed(self) -> None:  # noqa: B027
        """A refresh calls this. It matters to a source that cannot tell whether a file changed."""


class RemoteSource(Source):
    # If False, a cold load's files are compared with its checksums just after they begin to serve.
    verify_first = False

    @abstractmethod
    def content_key(self, file: File) -> str:
        """Equal for two files only when their bytes are known to be equal."""

    def listed_checksum(self, file: File) -> Checksum | None:
        """The checksum that the listing itself gives or suggests. This makes no request."""
        return None

    def checksum(self, file: File) -> Checksum | None:
        """The best checksum that the store has for a listed file. This may make requests."""
        return self.listed_checksum(file)
