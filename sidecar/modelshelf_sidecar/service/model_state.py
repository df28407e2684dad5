"""The one record that the sidecar keeps for a model's name."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache.index import CachedModel
from ..cache.notes import Pin
from ..catalog.lookup import Held
from ..contract.errors import InvalidModel, ModelShelfError
from ..contract.names import Version
from ..contract.wire import Label, Problem
from ..fetch.progress import Progress
from ..shared.backoff import Failures
from ..store.snapshot import Snapshot


class Check(NamedTuple):
    """How the last question to the model's source went."""

    at: float  # in seconds since the epoch
    versions: list[int]
    held: Held | None = None
    error: Problem | None = None


class Change(NamedTuple):
    """What a poll saw at the source in place of what serves."""

    fingerprint: str  # the same for as long as the source stands still
    version: int | None = None  # None if the source has nothing that can serve
    failed_digest: str = ""  # of the last revision that could not be adopted for this change


@dataclass(eq=False, slots=True)
class ModelState:
    name: str
    failures: Failures[str]  # by the revision's digest
    cached: CachedModel | None = None  # None until the name has led to a snapshot
    check: Check | None = None
    changes: dict[Version, Change] = field(default_factory=dict)
    settled: int | None = None  # a hash of what the last sweep saw and found nothing to do about
    fetches: list[Progress] = field(default_factory=list)
    pin: Pin | None = None
    awaits_preload: bool = False  # An outage has put its preload off, so polls are to fetch it.
    users: int = 0  # the tasks that are working with this record

    def serving(self, version: Version) -> Snapshot | None:
        return self.cached.serving(version) if self.cached else None

    def followed(self) -> dict[Version, Snapshot | None]:
        """The versions and labels that are kept up to date, and what serves each of them."""
        followed: dict[Version, Snapshot | None] = {}
        if (latest := self.serving(None)) or self.pin or self.awaits_preload:
            followed[None] = latest
        if self.cached:
            followed.update([*self.cached.current.items(), *self.cached.labels.items()])
        return followed

    def labels(self) -> dict[str, Label]:
        highest = max(self.check.versions, default=0) if self.check else 0
        return {
            label: {"version": s.version, "held_below": highest if s.version < highest else None}
            for label, s in (sorted(self.cached.labels.items()) if self.cached else ())
        }

    def knows_of(self, version: Version) -> bool:
        """Whether the source is known to have had that version."""
        if version is None or self.serving(version):
            return self.cached is not None
        return self.check is not None and version in self.check.versions

    def flaws(self, backing_off_at: float) -> dict[str, ModelShelfError]:
        """By digest, the revisions that were found flawed and were not to be tried at that time."""
        return {
            digest: failure.error()
            for digest, failure in self.failures.items()
            if issubclass(failure.kind, InvalidModel) and failure.until > backing_off_at
        }

    @property
    def is_in_use(self) -> bool:
        """Otherwise the record is only history, and may be forgotten."""
        has_snapshots = self.cached and self.cached.snapshots
        return bool(has_snapshots or self.pin or self.awaits_preload or self.users)
