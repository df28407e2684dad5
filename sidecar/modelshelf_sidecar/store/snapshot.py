"""One revision of one source, on this machine."""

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
    fresh_until: float = 0.0  # until then, a caller may be on its way to lock it
