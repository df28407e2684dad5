"""Reads cached files, and holds them against what their store and their snapshot say. It blocks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...base.tasks import check_wanted
from ...checksums import declared
from ...checksums.hashing import SHA256, digests, pieces_of
from ...contract.errors import ChecksumMismatch, InvalidModel, UpstreamDenied, UpstreamError
from ...shared.bounded import BoundedDict
from ...sources.base import Changed, Checksum, File, Interrupted, RemoteSource
from ...sources.retry import retrying
from ...store.digests import FileDigest, read_digests
from ...store.record import FILES, RECORD, Record, StoredFile, read_record

_REMEMBERED_FILES = 10_000


class StoreDown(UpstreamError):
    """A file cannot be checked now."""


class InDoubt(StoreDown):
    """A file differs from what may be its checksum, and that cannot be settled now."""


class Flaw(NamedTuple):
    path: str | None
    cause: str
    blob: str | None = None  # if what is flawed is the content that other snapshots share

    def __str__(self) -> str:
        return f"{self.path!r} {self.cause}" if self.path else self.cause


class Findings(NamedTuple):
    flaws: list[Flaw]
    files: int = 0
    # To keep with the snapshot. None if it has them, has no room for them, or is to be read again.
    new_digests: list[FileDigest] | None = None
    out_of_reach: bool = False  # what it was to be checked against


class Inspector:
    """One reads a file once, however many snapshots have it."""

    def __init__(self, blobs: Path) -> None:
        self._blobs = blobs
        self._known: BoundedDict[tuple[object, ...], FileDigest] = BoundedDict(_REMEMBERED_FILES)

    def inspect(self, folder: Path, root_of: Callable[[Record], RemoteSource | None]) -> Findings:
        try:
            record, published_ns = read_record(folder), (folder / RECORD).stat().st_mtime_ns
        except (OSError, msgspec.DecodeError):
            return Findings([Flaw(RECORD, "was changed or removed")])
        earlier, root = read_digests(folder, len(record.files)), root_of(record)
        flaws, found, out_of_reach = [], [], False
        for index, file in enumerate(record.files):
            check_wanted()
            path = folder / FILES / file.path
            try:
                try:
                    digest = self.digest(path, file, None if earlier else root)
                except StoreDown:
                    root, out_of_reach = None, True
                    digest = self.digest(path, file, None)
                if earlier:
                    unchanged = digest.sha256 == earlier[index].sha256
                else:
                    unchanged = bool(digest.against) or path.stat().st_mtime_ns <= published_ns
                if not unchanged:
                    raise ChecksumMismatch("was changed")
                found.append(digest)
            except (ChecksumMismatch, OSError) as error:
                flaws.append(self._flaw(path, file, error))
        if not record.has_digests and not flaws:  # It is from before these were enforced.
            flaws += _against_declared(folder, record)
        keep = record.has_digests and not (earlier or flaws or out_of_reach)
        return Findings(flaws, len(record.files), found if keep else None, out_of_reach)

    def digest(self, path: Path, file: StoredFile, root: RemoteSource | None) -> FileDigest:
        """Raises ChecksumMismatch if it is not what the store has, and StoreDown in an outage."""
        if (status := path.stat()).st_size != file.size:
            raise ChecksumMismatch(f"has {status.st_size:,} bytes in place of {file.size:,}")
        identity = file.blob, status.st_ino, status.st_mtime_ns, root is None
        if (known := self._known.get(identity)) is None:
            if root and file.size:
                known = _against_store(path, File(file.path, file.size, file.tag), root)
            else:
                known = FileDigest(*digests(pieces_of(path), [SHA256]))
            self._known[identity] = known
        return known

    def _flaw(self, path: Path, file: StoredFile, error: ChecksumMismatch | OSError) -> Flaw:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Flaw(file.path, "was removed")
        cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
        try:
            shared = file.blob and os.path.samefile(path, self._blobs / file.blob)
        except OSError:
            shared = False
        return Flaw(file.path, cause, file.blob if shared else None)


def contents_of(folder: Path, record: Record) -> declared.Contents:
    paths = {file.path for file in record.files}
    return declared.Contents(paths, record.entry, (folder / FILES).joinpath)


def _against_declared(folder: Path, record: Record) -> Iterator[Flaw]:
    contents = contents_of(folder, record)
    for claim in declared.claims_at_hand(contents):
        try:
            declared.check(claim, contents)
        except InvalidModel:
            yield Flaw(claim.path, f"differs from its checksum in {claim.origin!r}")


def _against_store(path: Path, file: File, root: RemoteSource) -> FileDigest:
    checksum = listed = root.listed_checksum(file)
    own, *actual = digests(pieces_of(path), [SHA256, *([listed.method] if listed else [])])
    try:
        if not listed or actual != [listed.digest]:
            checksum = _ask_store(file, root, listed)
        if checksum and checksum != listed:
            actual = digests(pieces_of(path), [checksum.method])
        if checksum and actual == [checksum.digest]:
            return FileDigest(own, checksum.origin, checksum.method.algorithm)
        # What only looks like a checksum must refuse no good file, so a second reading decides.
        if checksum and (checksum.certain or _read_again(file, root) != own):
            algorithm = checksum.method.algorithm
            raise ChecksumMismatch(f"differs from its {checksum.origin} ({algorithm})")
    except Changed:  # There is nothing left to compare with, and a poll will replace this copy.
        pass
    return FileDigest(own)


def _ask_store(file: File, root: RemoteSource, listed: Checksum | None) -> Checksum | None:
    try:
        return root.checksum(file)
    except UpstreamError as error:
        if not listed and isinstance(error, Interrupted | UpstreamDenied):
            raise StoreDown(str(error)) from None
        return listed


def _read_again(file: File, root: RemoteSource) -> str:
    try:
        return retrying(lambda: digests(root.read(file, 0, file.size), [SHA256]))[0]
    except Changed:
        raise
    except UpstreamError as error:
        raise InDoubt(f"{file.path!r} may be damaged, and {error}") from None
