"""What is on this machine: the snapshots of each source, and which of them serve."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base.logs import log
from ..catalog.revision import Revision
from ..contract.names import Version
from ..contract.wire import Damage
from ..store.snapshot import Snapshot
from ..store.snapshots import LABEL_MARK, Mark, is_locked, move_mark

_MARKED_LABELS = 24  # of one snapshot: so many names fit in its folder's one block


@dataclass(eq=False, slots=True)
class CachedModel:
    """The snapshots of one source. Several names can lead to it, such as `m` and `m.onnx`."""

    source: str
    names: set[str] = field(default_factory=set)
    pinned_names: frozenset[str] = frozenset()  # Most have none, and then share this one.
    snapshots: list[Snapshot] = field(default_factory=list)
    current: dict[int, Snapshot] = field(default_factory=dict)  # what serves each version
    latest: Snapshot | None = None
    labels: dict[str, Snapshot] = field(default_factory=dict)  # those that have been asked for
    # When the source gave the answer that stands, for each version, label and the latest.
    answered_at: dict[Version, float] = field(default_factory=dict)
    damage: list[Damage] = field(default_factory=list)  # until the version is fetched again
    unreported_damage: list[Damage] = field(default_factory=list)  # until `verify` has listed it

    @property
    def name(self) -> str:
        """For messages. It is the source's key if no name leads there under today's settings."""
        return min(self.names, default=self.source)

    def serving(self, version: Version) -> Snapshot | None:
        if version is None:
            return self.latest
        return self.labels.get(version) if isinstance(version, str) else self.current.get(version)

    def labels_of(self, snapshot: Snapshot) -> list[str | None]:
        """With None among them if it is the latest."""
        return [label for label in (None, *self.labels) if self.serving(label) is snapshot]

    def is_damaged(self, version: int) -> bool:
        return any(entry["version"] == version for entry in self.damage)

    def take_unreported_damage(self) -> list[Damage]:
        damage, self.unreported_damage = self.unreported_damage, []
        return damage

    def record_if_newer(self, version: Version, asked_at: float) -> bool:
        """Records the answer's time, and returns True, unless a later answer has overtaken it."""
        self.answered_at[version] = max(asked_at, self.answered_at.get(version, asked_at))
        return self.answered_at[version] == asked_at


class Index:
    """Each change of what serves is also marked in the snapshots' folders, for the next start."""

    def __init__(self) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        self.models: dict[str, CachedModel] = {}  # by source
        self.stale: set[Snapshot] = set()  # They serve nothing, and go once they are idle.
        self.models_present = 0
        # By the snapshot's id, since after a restart a local one is back only when it is asked for.
        self._leases: dict[str, list[str]] = {}

    def model_of(self, snapshot: Snapshot) -> CachedModel:
        return self.models[snapshot.source]

    def has(self, snapshot: Snapshot) -> bool:
        return self.snapshots.get(snapshot.id) is snapshot

    def is_sound(self, snapshot: Snapshot) -> bool:
        return self.has(snapshot) and not snapshot.damaged

    def copy_of(self, revision: Revision) -> Snapshot | None:
        model = self.models.get(revision.key)
        sound = (s for s in model.snapshots if not s.damaged) if model else ()
        return next(filter(revision.is_in, sound), None)

    def needs_download(self, revision: Revision) -> bool:
        return not (revision.is_in_place or self.copy_of(revision))

    def holders(self, snapshot: Snapshot) -> Iterator[str]:
        """Lazy, with the one that takes a system call last."""
        if snapshot.damaged and snapshot.folder and not snapshot.folder.exists():
            return  # There is nothing left to hold.
        model = self.model_of(snapshot)
        if model.latest is snapshot and model.pinned_names:
            yield "pin"
        yield from self._leases.get(snapshot.id, ())
        if snapshot.holds:
            yield "sidecar"
        if snapshot.folder and is_locked(snapshot.folder):
            yield "process"

    def is_idle(self, snapshot: Snapshot) -> bool:
        return not any(self.holders(snapshot))

    def would_replace(self, snapshot: Snapshot, asked: Version) -> bool:
        """Whether `serve` would put it in the place of another snapshot."""
        model = self.model_of(snapshot)
        places = model.current.get(snapshot.version), model.serving(asked)
        return any(old not in (None, snapshot) for old in places)

    def add_lease(self, snapshot_id: str, lease_id: str) -> None:
        self._leases.setdefault(snapshot_id, []).append(lease_id)

    def remove_lease(self, snapshot_id: str, lease_id: str) -> None:
        self._leases[snapshot_id].remove(lease_id)
        if not self._leases[snapshot_id]:
            del self._leases[snapshot_id]

    def add_name(self, source: str, name: str, is_pinned: bool) -> CachedModel:
        (model := self._model(source)).names.add(name)
        if is_pinned != (name in model.pinned_names):
            model.pinned_names ^= {name}
        return model

    def remove_name(self, model: CachedModel, name: str) -> None:
        model.names.remove(name)
        model.pinned_names -= {name}
        self._forget_if_unused(model)

    def add(self, snapshot: Snapshot, marks: frozenset[str]) -> None:
        """It serves what its marks say, which for a new snapshot is nothing."""
        model = self._model(snapshot.source)
        self.snapshots[snapshot.id] = snapshot
        self.models_present += not model.snapshots
        model.snapshots.append(snapshot)
        if Mark.CURRENT in marks and snapshot.version not in model.current:
            model.current[snapshot.version] = snapshot
        else:
            self.stale.add(snapshot)
        if Mark.LATEST in marks:
            model.latest = snapshot
            self._make_current(model, snapshot)
        for mark in marks if snapshot not in self.stale else ():
            if mark.startswith(LABEL_MARK):
                model.labels[mark.removeprefix(LABEL_MARK)] = snapshot

    def remove(self, snapshot: Snapshot) -> None:
        model = self.model_of(snapshot)
        self._stop_serving(model, snapshot)
        self.stale.remove(snapshot)
        model.snapshots.remove(snapshot)
        self.models_present -= not model.snapshots
        del self.snapshots[snapshot.id]
        self._forget_if_unused(model)

    def serve(self, snapshot: Snapshot, asked: Version, asked_at: float) -> bool:
        """Lets it serve its version, and the label or the latest if that was asked for.

        Returns False if a later answer of the source has decided otherwise for that version.
        """
        assert snapshot.verified or not self.would_replace(snapshot, asked)
        model, version = self.model_of(snapshot), snapshot.version
        if model.record_if_newer(version, asked_at):
            self._make_current(model, snapshot)
            model.damage = [entry for entry in model.damage if entry["version"] != version]
        if model.current.get(version) is not snapshot:
            return False
        if not isinstance(asked, int) and model.record_if_newer(asked, asked_at):
            self.point(model, asked, snapshot)
        for label in (None, *model.labels):  # A new revision of its version takes a label over.
            if (old := model.serving(label)) and old.version == version:
                self.point(model, label, snapshot)
        return True

    def point(self, model: CachedModel, label: str | None, new: Snapshot | None) -> None:
        """Lets a label, or the latest, be served by that snapshot or by none."""
        if (old := model.serving(label)) is new:
            return
        if label is None:
            _move(Mark.LATEST, old, new)
            model.latest = new
        elif new:
            has_room = len(model.labels_of(new)) < _MARKED_LABELS
            _move(LABEL_MARK + label, old, new if has_room else None)
            model.labels[label] = new
        else:
            _move(LABEL_MARK + label, model.labels.pop(label), None)

    def withdraw(self, snapshot: Snapshot) -> None:
        """It serves no more, and stays for as long as someone holds it."""
        model = self.model_of(snapshot)
        for label in model.labels_of(snapshot):
            self.point(model, label, None)
        self._stop_serving(model, snapshot)
        _move(Mark.CURRENT, snapshot, None)

    def mark_damaged(self, snapshot: Snapshot, damage: list[Damage] | None = None) -> None:
        """Its files are changed or gone, so the next request gets a new snapshot."""
        if not self.has(snapshot):
            return
        model = self.model_of(snapshot)
        model.unreported_damage += damage or ()
        if snapshot not in self.stale:
            model.damage += damage or ()
        if snapshot.folder:
            snapshot.damaged = True
            self.withdraw(snapshot)
            _move(Mark.DAMAGED, None, snapshot)
        else:
            self.remove(snapshot)

    def _model(self, source: str) -> CachedModel:
        if source not in self.models:
            self.models[source] = CachedModel(source)
        return self.models[source]

    def _forget_if_unused(self, model: CachedModel) -> None:
        if not (model.names or model.snapshots):
            del self.models[model.source]

    def _make_current(self, model: CachedModel, snapshot: Snapshot) -> None:
        if (earlier := model.current.get(snapshot.version)) is snapshot:
            return
        _move(Mark.CURRENT, earlier, snapshot)
        model.current[snapshot.version] = snapshot
        self.stale.discard(snapshot)
        if earlier:
            self.stale.add(earlier)

    def _stop_serving(self, model: CachedModel, snapshot: Snapshot) -> None:
        if model.latest is snapshot:
            model.latest = None
        for label in filter(None, model.labels_of(snapshot)):
            del model.labels[label]
        if model.current.get(snapshot.version) is snapshot:
            del model.current[snapshot.version]
        self.stale.add(snapshot)


def _move(mark: str, old: Snapshot | None, new: Snapshot | None) -> None:
    """A mark matters only to the next start, so one that cannot be moved stops no swap."""
    try:
        move_mark(mark, old.folder if old else None, new.folder if new else None)
    except OSError as error:
        log.warning("a restart may serve an earlier revision until it has polled: %s", error)
