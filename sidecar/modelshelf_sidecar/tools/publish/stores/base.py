"""What publishing needs of a place, besides listing and reading it."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from ....sources.base import File, Source
from ....sources.retry import Retries

# A store may take a while to answer once it has all of a large file.
PATIENT = Retries(stall_seconds=120)
PART_BYTES = 16 << 20
PARTS_AT_ONCE = 8
TRIES_OF_A_PART = 4


Count = Callable[[int], None]  # Told of the bytes that are sent, it raises if the upload is to end.


class CountedFile(io.BufferedReader):
    def __init__(self, path: Path, count: Count) -> None:
        super().__init__(io.FileIO(path))
        self._count = count

    def read(self, size: int | None = -1) -> bytes:
        self._count(len(piece := super().read(size)))
        return piece


class Store(ABC):
    """Paths are relative to `source`, which is one model's folder."""

    source: Source
    ready_file: str | None = None  # what its sidecars take to say that a version is complete

    @abstractmethod
    def write_if(self, path: str, content: bytes, expected: File | None) -> bool:
        """Writes in one step, if the file is still as it was listed or, for None, is not there.

        False can also mean that an earlier try of this very write has got through.
        """

    @abstractmethod
    def upload(self, path: str, file: Path, count: Count) -> None: ...

    def check_conditions(self, path: str, content: bytes, is_ours: bool) -> None:  # noqa: B027
        """Raises if the store ignores conditions, by trying them on a file with that content.

        The file is then deleted again if `is_ours`.
        """
