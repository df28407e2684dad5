"""Reads the files of a snapshot in the cache, and says which are damaged. All of this blocks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...base.threads import raise_if_cancelled
from ...checksums import declared
from ...contract.errors import ChecksumMismatch, InvalidModel
from ...store.digests import FileDigest, read_digests
from ...store.record import FILES, RECORD, Record, StoredFile, read_record
from .store import FileDigests, NoVerdict, StoreCheck


class Flaw(NamedTuple):
    path: str | None
    cause: str
    blob: str | None = None  # if the flaw is in the content that other snapshots share

    def __str__(self) -> str:
        return f"{self.path!r} {self.cause}" if self.path else self.cause


class Findings(NamedTuple):
    flaws: list[Flaw]
    files: int = 0
    new_digests: list[FileDigest] | None = None  # to keep with the snapshot, for a later `verify`
    no_verdict: str | None = None  # why some files could not be compared with their checksums


def inspect(
    folder: Path, blobs: Path, digests: FileDigests, store_of: Callable[[Record], StoreCheck | None]
) -> Findings:
    """The first reading compares the files with their store, and later ones with the first."""
    try:
        record, published_ns = read_record(folder), (folder / RECORD).stat().st_mtime_ns
    except (OSError, msgspec.DecodeError):
        return Findings([Flaw(RECORD, "was changed or removed")])
    earlier = read_digests(folder, len(record.files))
    store = None if earlier else store_of(record)
    flaws, found, no_verdict = [], [], None
    for position, file in enumerate(record.files):
        raise_if_cancelled()
        path, is_confirmed = folder / FILES / file.path, False
        try:
            try:
                found.append(digest := digests.of(path, file, store))
                if earlier and digest.sha256 != earlier[position].sha256:
                    raise ChecksumMismatch("was changed")
                is_confirmed = bool(earlier or digest.against)
            except NoVerdict as error:
                no_verdict = no_verdict or str(error)
            if not is_confirmed and path.stat().st_mtime_ns > published_ns:
                raise ChecksumMismatch("was changed")
        except (ChecksumMismatch, OSError) as error:
            flaws.append(_flaw(path, file, error, blobs))
    if not record.has_digests and not flaws:  # Its release did not enforce the user's checksums.
        flaws += _against_declared(folder, record)
    keep = record.has_digests and not (earlier or flaws or no_verdict)
    return Findings(flaws, len(record.files), found if keep else None, no_verdict)


def contents_of(folder: Path, record: Record) -> declared.Contents:
    paths = {file.path for file in record.files}
    return declared.Contents(paths, record.entry, (folder / FILES).joinpath)


def _flaw(path: Path, file: StoredFile, error: ChecksumMismatch | OSError, blobs: Path) -> Flaw:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Flaw(file.path, "was removed")
    cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
    try:
        shared = file.blob and os.path.samefile(path, blobs / file.blob)
    except OSError:
        shared = False
    return Flaw(file.path, cause, file.blob if shared else None)


def _against_declared(folder: Path, record: Record) -> Iterator[Flaw]:
    contents = contents_of(folder, record)
    for claim in declared.claims_at_hand(contents):
        try:
            declared.check(claim, contents)
        except InvalidModel:
            yield Flaw(claim.path, f"differs from its checksum in {claim.origin!r}")
