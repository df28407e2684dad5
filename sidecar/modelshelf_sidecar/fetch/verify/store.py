"""Compares a cached file with the checksum that its store has. All of this blocks."""

from pathlib import Path

from ...checksums.hashing import SHA256, digests, pieces_of
from ...contract.errors import ChecksumMismatch, UpstreamDenied, UpstreamError
from ...shared.bounded import BoundedDict
from ...sources.base import Changed, Checksum, File, RemoteSource
from ...sources.retry import Interrupted
from ...store.digests import FileDigest
from ...store.record import StoredFile

_REMEMBERED_FILES = 10_000


class NoVerdict(UpstreamError):
    """A file cannot be verified now, as its store is down or no longer has it."""


class StoreCheck:
    """The comparison of one snapshot's files with their store.

    A `strict` one is for a snapshot that may not serve without a verdict. Where the store will not
    tell a checksum, it reads the file from there a second time.
    """

    def __init__(self, root: RemoteSource, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._is_down = False  # Each question to a store that is down takes all its retries.

    def compare(self, path: Path, file: File) -> FileDigest:
        """Raises ChecksumMismatch if the file differs, and NoVerdict if that cannot be told."""
        try:
            return self._compare(path, file)
        except Changed as error:
            if self._strict:  # Its fetch starts again, from a new listing.
                raise
            raise NoVerdict(str(error)) from None

    def _compare(self, path: Path, file: File) -> FileDigest:
        listed = self._root.listed_checksum(file)
        try:
            checksum = listed or self._ask(file)  # First, so that no file is hashed in vain.
        except NoVerdict:
            if not self._strict:
                raise
            if (own := _unchecked(path)).sha256 != self._read_again(file):
                raise ChecksumMismatch("differs from a second reading of it") from None
            return own
        if not checksum:
            return _unchecked(path)
        sha256, actual = digests(pieces_of(path), [SHA256, checksum.method])
        if listed and actual != listed.digest:  # A listing's ETag may only look like an MD5.
            if not (checksum := self._ask_or(listed, file)):
                return FileDigest(sha256)
            if checksum.method != listed.method:
                [actual] = digests(pieces_of(path), [checksum.method])
        if actual == checksum.digest:
            return FileDigest(sha256, checksum.origin, checksum.method.algorithm)
        # What only looks like a checksum must refuse no good file, so a second reading decides.
        if checksum.certain or self._read_again(file) != sha256:
            algorithm = checksum.method.algorithm
            raise ChecksumMismatch(f"differs from its {checksum.origin} ({algorithm})")
        return FileDigest(sha256)

    def _ask(self, file: File) -> Checksum | None:
        """None if the store has no checksum for it."""
        if self._is_down:
            raise NoVerdict(f"{self._root} does not tell its checksums")
        try:
            return self._root.checksum(file)
        except (Interrupted, UpstreamDenied) as error:
            self._is_down = True
            raise NoVerdict(str(error)) from None
        except Changed:
            raise
        except UpstreamError:  # It does not understand the question.
            return self._root.listed_checksum(file)

    def _ask_or(self, listed: Checksum, file: File) -> Checksum | None:
        try:
            return self._ask(file)
        except (NoVerdict, Changed):
            return listed

    def _read_again(self, file: File) -> str:
        root = self._root
        try:
            return root.retries.run(lambda: digests(root.read(file, 0, file.size), [SHA256]))[0]
        except Changed:
            raise
        except UpstreamError as error:
            raise NoVerdict(f"{file.path!r} may be damaged, and {error}") from None


class FileDigests:
    """Remembers what it has read, so a file that many snapshots share is read only once."""

    def __init__(self) -> None:
        self._known: BoundedDict[tuple[object, ...], FileDigest] = BoundedDict(_REMEMBERED_FILES)

    def of(self, path: Path, file: StoredFile, store: StoreCheck | None) -> FileDigest:
        """Without a store, only the file's size is checked."""
        if (status := path.stat()).st_size != file.size:
            raise ChecksumMismatch(f"has {status.st_size:,} bytes in place of {file.size:,}")
        identity = file.blob, status.st_ino, status.st_mtime_ns, store is None
        if (known := self._known.get(identity)) is None:
            listed = File(file.path, file.size, file.tag)
            known = store.compare(path, listed) if store and file.size else _unchecked(path)
            self._known[identity] = known
        return known


def _unchecked(path: Path) -> FileDigest:
    return FileDigest(*digests(pieces_of(path), [SHA256]))
