"""File contents, each written once and stored once however many snapshots have it."""

import os
import stat
import struct
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Self

from ..base import threads
from ..base.tasks import SingleFlight, Work
from ..contract.digest import digest
from .folder import CacheFolder
from .leftovers import Leftover, discard

# A blob of this size or more notes how far each range has come, past its own end, so that a later
# sidecar can go on from there. The blocks that are counted for such a file leave room for that.
RESUMABLE_BYTES = 16 << 20

_SMALL_BYTES = 1 << 20  # Up to here, allocating the blocks first costs more than it saves.
_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL
_NOTE = struct.Struct("<QQ")  # where one range starts, and how far it is written
_PROGRAM_STARTS = (b"#!", b"\x7fELF")


class Blobs:
    """Which blobs are whole. Their space is the disk cache's to reserve and to free."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._whole: dict[str, int] = {}  # with the time of their last write
        self._begun: set[str] = set()  # by an earlier sidecar
        self._corrupt: set[str] = set()
        self._writes: SingleFlight[str, None] = SingleFlight("a download")

    def __contains__(self, key: str) -> bool:
        return key in self._whole

    def path(self, key: str) -> str:
        return f"{self._folder.blobs}/{key}"

    def key_for(self, content_key: str) -> str:
        """The content of a corrupt blob goes under another key, and is found there afterwards."""
        key = content_key
        while key in self._corrupt or (key not in self._whole and digest(key) in self._whole):
            key = digest(key)
        return key

    def is_corrupt(self, key: str) -> bool:
        return key in self._corrupt

    def mark_corrupt(self, key: str) -> None:
        """No later snapshot will share it. It stays until the snapshots that have it are gone."""
        self._corrupt.add(key)

    def find_changed(self, keys: Iterable[str]) -> list[str]:
        """Marks those as corrupt that someone has deleted or written to. It blocks."""
        changed = []
        for key in keys:
            if (written_ns := self._whole.get(key)) is not None:
                with suppress(FileNotFoundError):
                    if os.stat(self.path(key)).st_mtime_ns <= written_ns:
                        continue
                self.mark_corrupt(key)
                changed.append(key)
        return changed

    def recover(self, whole: Iterable[str], written_ns: int, begun: Iterable[str] = ()) -> None:
        self._whole.update(dict.fromkeys(whole, written_ns))
        self._begun.update(begun)

    def writer(self, key: str, size: int) -> "BlobWriter":
        """A size of 0 stands for one that is not known yet."""
        is_begun = key in self._begun
        self._begun.discard(key)
        return BlobWriter(self.path(key), size, is_begun, partial(self._whole.__setitem__, key))

    async def write_once(self, key: str, write: Work[None]) -> None:
        """Fetches that need the same blob share one write, which goes on until `delete`."""
        await self._writes.join(key, write)

    async def delete(self, keys: Collection[str]) -> list[Leftover]:
        await self._writes.cancel(keys)
        for key in keys:
            self._whole.pop(key, None)
        self._corrupt.difference_update(keys)
        self._begun.difference_update(keys)
        paths = (self._folder.blobs / key for key in keys)
        return await threads.CACHE_FOLDER.run(discard, self._folder, paths)

    async def stop(self) -> None:
        await self._writes.cancel()


class BlobWriter:
    """Writes one blob, from one thread or in ranges from several. Its methods block."""

    def __init__(
        self, path: str, size: int, is_begun: bool, on_finish: Callable[[int], None]
    ) -> None:
        self.is_begun = is_begun
        self._path, self._size, self._on_finish = path, size, on_finish
        # The kernel lets one thread write to a file at a time, and has the others spin meanwhile.
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._is_closed = False
        self._first_bytes = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def progress(self) -> dict[int, int]:
        """How far an earlier sidecar had written each range, by the range's start."""
        with open(self._path, "rb") as file:
            file.seek(self._notes_start)
            notes = file.read()
        whole = notes[: len(notes) - len(notes) % _NOTE.size]
        return {start: reached for start, reached in _NOTE.iter_unpack(whole) if reached}

    def write(self, piece: bytes | memoryview, at: int) -> None:
        if not at and len(piece) >= 4:
            self._first_bytes = bytes(piece[:4])
        self._write_at(piece, at)

    def save_progress(self, range_number: int, start: int, reached: int) -> None:
        """It is not flushed, so it holds only within one boot of the machine."""
        if self._size >= RESUMABLE_BYTES:
            at = self._notes_start + range_number * _NOTE.size
            self._write_at(_NOTE.pack(start, reached), at)

    def finish(self, is_program: bool | None = None) -> None:
        """Makes the blob read-only, which is how a later sidecar tells that it is whole."""
        with self._lock:
            descriptor = self._open()
            if self._size >= RESUMABLE_BYTES:
                os.ftruncate(descriptor, self._size)
            if is_program is None:  # A bucket keeps no mode, so the first bytes have to tell.
                start = self._first_bytes or os.pread(descriptor, 4, 0)
                is_program = start.startswith(_PROGRAM_STARTS)
            os.fchmod(descriptor, 0o555 if is_program else 0o444)
            self._on_finish(os.fstat(descriptor).st_mtime_ns)
        self.close()

    def close(self) -> None:
        """Afterwards no thread touches the file, not even one that wakes from a stalled read."""
        with self._lock:
            descriptor, self._descriptor, self._is_closed = self._descriptor, None, True
            if descriptor is not None:
                os.close(descriptor)

    @property
    def _notes_start(self) -> int:
        """Aligned, so that no note lies across two pages, where a kill could tear it."""
        return self._size + -self._size % _NOTE.size

    def _write_at(self, data: bytes | memoryview, at: int) -> None:
        with self._lock:
            descriptor, written = self._open(), 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], at + written)

    def _open(self) -> int:
        if self._is_closed:
            raise threads.Cancelled
        if self._descriptor is None and self.is_begun:
            self._descriptor = os.open(self._path, os.O_RDWR)
        elif self._descriptor is None:
            self._descriptor = _create(self._path)
            if self._size > _SMALL_BYTES and sys.platform == "linux":
                os.posix_fallocate(self._descriptor, 0, self._size)
        return self._descriptor


def is_finished(status: os.stat_result, size: int) -> bool:
    return status.st_size == size and not status.st_mode & stat.S_IWUSR


def _create(path: str) -> int:
    try:
        return os.open(path, _NEW, 0o644)
    except FileExistsError:  # An earlier try left it.
        os.unlink(path)
        return os.open(path, _NEW, 0o644)
