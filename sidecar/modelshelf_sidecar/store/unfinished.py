"""Large fetches that a stop or a crash cut short, and the blobs that they had begun."""

import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from ..contract.digest import digest
from . import partial
from .folder import CacheFolder, make_folder
from .record import FETCHING, Record, decode_record, this_boot
from .snapshots import delete


@dataclass
class Unfinished:
    id: str  # its folder in staging
    record: Record
    whole: set[str] = field(default_factory=set)
    begun: set[str] = field(default_factory=set)


def note_fetch(cache: CacheFolder, snapshot_id: str, record: Record) -> None:
    """In the room that the snapshot's own record will take."""
    make_folder(cache.staging / snapshot_id)
    (cache.staging / snapshot_id / FETCHING).write_bytes(record.encode())


def clear_staging(cache: CacheFolder) -> list[Unfinished]:
    """Leaves only the notes of the fetches that can go on."""
    kept: dict[tuple[str, str], Unfinished] = {}
    for name in cache.names_in(cache.staging):
        folder, record = cache.staging / name, None
        with suppress(OSError, msgspec.DecodeError):
            record = decode_record((folder / FETCHING).read_bytes())
        if not record or record.boot != this_boot() or (record.source, record.revision) in kept:
            delete(folder)
            continue
        for other in set(os.listdir(folder)) - {FETCHING}:
            delete(folder / other)
        aside = digest("unfinished", name, record.revision, os.getpid(), len(kept))
        os.rename(folder, cache.staging / aside)  # The fetch that goes on needs its name.
        kept[record.source, record.revision] = Unfinished(aside, record)
    return list(kept.values())


def find_blobs(cache: CacheFolder, fetch: Unfinished, known: Container[str]) -> None:
    for file in fetch.record.files:
        if file.blob and file.blob not in known:
            with suppress(FileNotFoundError):
                status = (cache.blobs / file.blob).stat()
                # One with another link was part of a snapshot, which has been found damaged.
                if partial.is_finished(status, file.size) and status.st_nlink == 1:
                    fetch.whole.add(file.blob)
                elif status.st_size > file.size and status.st_nlink == 1:
                    fetch.begun.add(file.blob)
