"""Reads the cache folder at start, and clears away what a crash left."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .digests import DIGESTS
from .folder import CacheFolder
from .record import FILES, RECORD, Record, read_record, this_boot
from .snapshots import LOCK, Mark, delete, is_locked
from .unfinished import Unfinished, clear_staging, find_blobs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    folder: Path
    record: Record
    marks: frozenset[Mark] = frozenset()
    used_ns: int = 0
    damaged: bool = False
    published_ns: int = 0
    unread: bool = False  # its digests are yet to be taken


def recover(cache: CacheFolder) -> tuple[list[Found], list[Unfinished]]:
    """The snapshots, the least recently used first, and the fetches that can go on.

    Only their blobs are left, and none for a damaged snapshot.
    """
    unfinished = clear_staging(cache)
    found = []
    blobs: dict[str, int] = {}
    for name in cache.names_in(cache.snapshots):
        folder = cache.snapshots / name
        try:
            record = read_record(folder)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError) as error:
            log.warning("dropped the snapshot %s, which has no record: %s", name, error)
            os.rename(folder, cache.staging / name)
            delete(cache.staging / name)
            continue
        try:
            found.append(_inspect(cache, folder, record, blobs))
        except (FileNotFoundError, NotADirectoryError, _Damaged) as error:
            log.warning("%r version %d is not whole: %s", record.name, record.version, error)
            found.append(Found(folder, record, damaged=True))
    for fetch in unfinished:
        find_blobs(cache, fetch, blobs)
    needed = set(blobs).union(*(fetch.whole | fetch.begun for fetch in unfinished))
    for name in set(cache.names_in(cache.blobs)) - needed:
        os.unlink(cache.blobs / name)
    return sorted(found, key=lambda snapshot: snapshot.used_ns), unfinished


class _Damaged(Exception):
    pass


def _inspect(cache: CacheFolder, folder: Path, record: Record, blobs: dict[str, int]) -> Found:
    marks = frozenset(Mark).intersection(names := os.listdir(folder))
    if Mark.DAMAGED in marks:
        raise _Damaged("it was found to be damaged")
    # Within one boot the page cache has what the disk has not, and a live holder proves as much.
    if Mark.FLUSHED not in marks and record.boot != this_boot() and not is_locked(folder):
        raise _Damaged("the machine went down before it was flushed")
    used_ns = (folder / LOCK).stat().st_mtime_ns
    inodes = []
    for file in record.files:
        status = os.stat(f"{folder}/{FILES}/{file.path}")
        if status.st_size != file.size:
            raise _Damaged(f"{file.path!r} has another size")
        inodes.append(status.st_ino)
    for file, inode in zip(record.files, inodes, strict=True):
        if file.blob and blobs.get(file.blob) != inode:
            _share(cache, folder / FILES / file.path, file.blob, blobs)
    published_ns = (folder / RECORD).stat().st_mtime_ns
    unread = record.has_digests and DIGESTS not in names
    return Found(folder, record, marks, used_ns, published_ns=published_ns, unread=unread)


def _share(cache: CacheFolder, file: Path, key: str, blobs: dict[str, int]) -> None:
    """Makes file and blob one inode again, as a copy of the folder loses the hard links."""
    blob, spare = cache.blobs / key, cache.staging / key
    if not (blob.exists() and blob.samefile(file)):
        original, link = (blob, file) if key in blobs else (file, blob)
        os.link(original, spare)
        os.rename(spare, link)
    blobs[key] = blob.stat().st_ino
