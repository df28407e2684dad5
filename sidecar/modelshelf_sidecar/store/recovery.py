"""Reads the cache folder at start, and clears away what a crash left."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..base.logs import log
from .digests import DIGESTS
from .folder import CacheFolder, is_id
from .leftovers import Leftover, discard
from .record import FILES, RECORD, Record, decode_record, this_boot
from .snapshots import LABEL_MARK, LOCK, Mark, is_locked
from .unfinished import Unfinished, clear_staging, find_blobs

_MARKS = frozenset(Mark)


class Found(NamedTuple):
    folder: Path
    record: Record
    record_bytes: int
    marks: frozenset[str] = frozenset()
    used_ns: int = 0
    published_ns: int = 0
    damaged: bool = False
    unverified: bool = False  # The last sidecar stopped before it had read the files.


class Recovered(NamedTuple):
    snapshots: list[Found]  # the least recently used first
    unfinished: list[Unfinished]
    leftovers: list[Leftover]


def recover(cache: CacheFolder) -> Recovered:
    """Leaves only the blobs of sound snapshots, and of the fetches that can go on."""
    unfinished, leftovers = clear_staging(cache)
    blobs = _Blobs(cache)
    found = {name: _find(cache, name, blobs) for name in cache.names_in(cache.snapshots)}
    for fetch in unfinished:
        find_blobs(cache, fetch, blobs.needed)
    leftovers += discard(cache, [cache.snapshots / name for name in found if not found[name]])
    leftovers += discard(cache, blobs.unneeded(*(f.whole | f.begun for f in unfinished)))
    snapshots = sorted(filter(None, found.values()), key=lambda snapshot: snapshot.used_ns)
    return Recovered(snapshots, unfinished, leftovers)


class _Damaged(Exception):
    pass


class _Blobs:
    def __init__(self, cache: CacheFolder) -> None:
        self.needed: set[str] = set()
        self._cache = cache
        self._inodes = {entry.name: entry.inode() for entry in os.scandir(cache.blobs)}

    def share(self, key: str, file: str, inode: int) -> None:
        """Makes file and blob one inode again, as a copy of the folder loses the hard links."""
        if self._inodes.get(key) != inode:
            blob, spare = self._cache.blobs / key, self._cache.staging / key
            if not (blob.exists() and blob.samefile(file)):
                original, link = (blob, file) if key in self.needed else (file, blob)
                os.link(original, spare)
                os.rename(spare, link)
            self._inodes[key] = blob.stat().st_ino
        self.needed.add(key)

    def unneeded(self, *also_needed: set[str]) -> list[Path]:
        keys = set(self._inodes).difference(self.needed, *also_needed)
        return [self._cache.blobs / key for key in keys if is_id(key)]


def _find(cache: CacheFolder, name: str, blobs: _Blobs) -> Found | None:
    # Paths are strings here, since pathlib would take half of the start's time.
    folder = f"{cache.snapshots}/{name}"
    try:
        with open(f"{folder}/{RECORD}", "rb", buffering=0) as file:
            record = decode_record(content := file.read())
            published_ns = os.fstat(file.fileno()).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError) as error:
        log.warning("dropped the snapshot %s, which has no record: %s", name, error)
        return None
    known = cache.snapshots / name, record, len(content)
    try:
        names = os.listdir(folder)
        marks = frozenset(n for n in names if n in _MARKS or n.startswith(LABEL_MARK))
        used_ns = os.stat(f"{folder}/{LOCK}").st_mtime_ns
        _check(folder, record, marks, blobs)
    except (FileNotFoundError, NotADirectoryError, _Damaged) as error:
        log.warning("%r version %d is not whole: %s", record.name, record.version, error)
        return Found(*known, damaged=True)
    unverified = record.has_digests and DIGESTS not in names
    return Found(*known, marks, used_ns, published_ns, unverified=unverified)


def _check(folder: str, record: Record, marks: frozenset[str], blobs: _Blobs) -> None:
    if Mark.DAMAGED in marks:
        raise _Damaged("it was found to be damaged")
    # Within one boot the page cache has what the disk has not, and a live holder proves as much.
    if Mark.FLUSHED not in marks and record.boot != this_boot() and not is_locked(Path(folder)):
        raise _Damaged("the machine went down before it was flushed")
    links = []
    for file in record.files:
        status = os.stat(path := f"{folder}/{FILES}/{file.path}")
        if status.st_size != file.size:
            raise _Damaged(f"{file.path!r} has another size")
        if file.blob:
            links.append((file.blob, path, status.st_ino))
    for link in links:
        blobs.share(*link)
