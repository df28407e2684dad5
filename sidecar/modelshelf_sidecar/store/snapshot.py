"""One revision of one source, on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..checksums.declared import Claim


@dataclass(eq=False, slots=True)
class Snapshot:
    id: str
    source: str  # the source's key
    version: int
    revision: str
    size: int
    format: str | None
    path: str  # what callers are given
    folder: Path | None = None  # its folder in the cache; None for a local model, used in place
    claims: tuple[Claim, ...] = ()  # the user's checksums that a local model has passed
    damaged: bool = False  # kept only for those that held it when that was found
    verified: bool = False  # Its files have been compared with whatever checksums the store has.
    checking: bool = False  # The background has yet to read its files, and to keep their digests.
    protected_until: float = 0.0  # Until then, a caller may be on its way to lock it.
    holds: int = 0  # of the sidecar's own


@contextmanager
def holding(snapshot: Snapshot | None) -> Iterator[None]:
    """Keeps the snapshot from being evicted while the sidecar itself needs it."""
    if snapshot:
        snapshot.holds += 1
    try:
        yield
    finally:
        if snapshot:
            snapshot.holds -= 1
