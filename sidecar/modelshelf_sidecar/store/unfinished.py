"""Large fetches that a stop or a crash cut short, and the blobs that they had begun."""

import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from ..contract.digest import digest
from . import blobs
from .folder import CacheFolder, make_folder
from .leftovers import Leftover, discard
from .record import FETCHING, Record, decode_record, this_boot


@dataclass
class Unfinished:
    id: str  # its folder in staging
    record: Record
    whole: set[str] = field(default_factory=set)
    begun: set[str] = field(default_factory=set)


def save_fetch(cache: CacheFolder, snapshot_id: str, record: Record) -> None:
    """Lets a later sidecar go on with it. It takes the space reserved for the final record."""
    make_folder(cache.staging / snapshot_id)
    (cache.staging / snapshot_id / FETCHING).write_bytes(record.encode())


def clear_staging(cache: CacheFolder) -> tuple[list[Unfinished], list[Leftover]]:
    """Leaves only the records of the fetches that can go on, and what cannot be deleted."""
    unwanted = []
    kept: dict[tuple[str, str], Unfinished] = {}
    for name in cache.names_in(cache.staging):
        folder, record = cache.staging / name, None
        with suppress(OSError, msgspec.DecodeError):
            record = decode_record((folder / FETCHING).read_bytes())
        if not record or record.boot != this_boot() or (record.source, record.revision) in kept:
            unwanted.append(folder)
            continue
        aside = digest("unfinished", name, record.revision, os.getpid(), len(kept))
        os.rename(folder, cache.staging / aside)  # The fetch that goes on needs its name.
        unwanted += (path for path in (cache.staging / aside).iterdir() if path.name != FETCHING)
        kept[record.source, record.revision] = Unfinished(aside, record)
    return list(kept.values()), discard(cache, unwanted)


def find_blobs(cache: CacheFolder, fetch: Unfinished, known: Container[str]) -> None:
    for file in fetch.record.files:
        if file.blob and file.blob not in known:
            with suppress(FileNotFoundError):
                status = (cache.blobs / file.blob).stat()
                # One with another link was part of a snapshot, which has been found damaged.
                if blobs.is_finished(status, file.size) and status.st_nlink == 1:
                    fetch.whole.add(file.blob)
                elif status.st_size > file.size and status.st_nlink == 1:
                    fetch.begun.add(file.blob)
