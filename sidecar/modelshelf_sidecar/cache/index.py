"""What is on this machine: which snapshot answers for a name and version, and who holds it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..catalog.revision import Revision
from ..contract.wire import Damage
from ..store.snapshot import Snapshot
from ..store.snapshots import Mark, is_locked


@dataclass(eq=False, slots=True)
class Model:
    """One source. Several names can lead to it: `churn` and `churn.onnx`, say."""

    names: set[str] = field(default_factory=set)
    snapshots: list[Snapshot] = field(default_factory=list)
    current: dict[int, Snapshot] = field(default_factory=dict)  # by version
    latest: Snapshot | None = None
    # When the source was asked, for each version and for the latest (None).
    as_of: dict[int | None, float] = field(default_factory=dict)
    damage: list[Damage] = field(default_factory=list)  # until it is healed

    def serving(self, version: int | None) -> Snapshot | None:
        return self.latest if version is None else self.current.get(version)

    def awaits_healing(self, version: int) -> bool:
        return any(entry["version"] == version for entry in self.damage)

    def is_news(self, version: int | None, asked_at: float) -> bool:
        """False for a slow fetch that a later answer has overtaken."""
        self.as_of[version] = max(asked_at, self.as_of.get(version, asked_at))
        return self.as_of[version] == asked_at


class Inventory:
    def __init__(self) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        self.by_name: dict[str, Model] = {}
        self.by_source: dict[str, Model] = {}
        self.stale: set[Snapshot] = set()  # They answer for nothing, and go once they are idle.
        self.pinned: set[str] = set()
        self.models_present = 0
        # For each predictor, the snapshots that it has in memory, and whether a call is using them.
        self.loaded: dict[str, dict[str, bool]] = {}
        self.names_in_memory: dict[str, set[str]] = {}  # for each predictor
        self.leases_in_memory: dict[str, set[str]] = {}  # the same
        self.on_named: Callable[[str], None] = lambda name: None
        self._holders: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def name(self, name: str, source: str) -> Model:
        if earlier := self.by_name.get(name):
            earlier.names.discard(name)
        model = self.by_name[name] = self._model(source)
        model.names.add(name)
        self.on_named(name)
        return model

    def add(self, snapshot: Snapshot, marks: frozenset[Mark] = frozenset()) -> None:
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

    def remove(self, snapshot: Snapshot) -> None:
        model = self.by_source[snapshot.source]
        self.withdraw(snapshot, on_disk=False)
        self.stale.remove(snapshot)
        model.snapshots.remove(snapshot)
        self.models_present -= not model.snapshots
        del self.snapshots[snapshot.id]

    def has(self, snapshot: Snapshot) -> bool:
        return self.snapshots.get(snapshot.id) is snapshot

    def name_of(self, snapshot: Snapshot) -> str:
        """Its source's key, if no name leads there under today's settings."""
        return min(self.by_source[snapshot.source].names, default=snapshot.source)

    def is_sound(self, snapshot: Snapshot) -> bool:
        return self.has(snapshot) and not snapshot.damaged

    def copy_of(self, revision: Revision) -> Snapshot | None:
        model = self.by_source.get(revision.key)
        sound = (s for s in model.snapshots if not s.damaged) if model else ()
        return next(filter(revision.is_in, sound), None)

    def adopt(self, snapshot: Snapshot, asked_at: float, as_latest: bool) -> None:
        """Lets the snapshot answer from now on, in place of the one that did."""
        model = self.by_source[snapshot.source]
        if model.is_news(snapshot.version, asked_at):
            self._make_current(model, snapshot)
            model.damage = [entry for entry in model.damage if entry["version"] != snapshot.version]
        latest = model.latest
        if as_latest and model.is_news(None, asked_at):
            latest = snapshot
        latest = latest and model.current.get(latest.version)
        if latest is not model.latest:
            _move(Mark.LATEST, model.latest, latest)
            model.latest = latest

    def withdraw(self, snapshot: Snapshot, on_disk: bool = True) -> None:
        """Lets the snapshot answer no more."""
        model = self.by_source[snapshot.source]
        if model.latest is snapshot:
            model.latest = None
        if model.current.get(snapshot.version) is snapshot:
            del model.current[snapshot.version]
        self.stale.add(snapshot)
        if on_disk:
            _move(Mark.LATEST, snapshot, None)
            _move(Mark.CURRENT, snapshot, None)

    def condemn(self, snapshot: Snapshot, damage: list[Damage] | None = None) -> None:
        """Its files are changed or gone. The next to ask gets a new one."""
        if not self.has(snapshot):
            return
        if damage and snapshot not in self.stale:
            self.by_source[snapshot.source].damage += damage
        if snapshot.folder:
            snapshot.damaged = True
            self.withdraw(snapshot)
            _move(Mark.DAMAGED, None, snapshot)
        else:
            self.remove(snapshot)

    def hold(self, snapshot_id: str, holder: str) -> None:
        self._holders[snapshot_id][holder] += 1

    def let_go(self, snapshot_id: str, holder: str) -> None:
        holders = self._holders[snapshot_id]
        holders[holder] -= 1
        if not holders[holder]:
            del holders[holder]
        if not holders:
            del self._holders[snapshot_id]

    @contextmanager
    def holding(self, snapshot: Snapshot | None) -> Iterator[None]:
        """A hold of the sidecar's own, for the length of some work."""
        if snapshot:
            self.hold(snapshot.id, "sidecar")
        try:
            yield
        finally:
            if snapshot:
                self.let_go(snapshot.id, "sidecar")

    def holders(self, snapshot: Snapshot) -> Iterator[str]:
        """Lazy, with the one that takes a system call last."""
        if snapshot.damaged and snapshot.folder and not snapshot.folder.exists():
            return  # There is nothing left to hold.
        model = self.by_source[snapshot.source]
        if model.latest is snapshot and not self.pinned.isdisjoint(model.names):
            yield "pin"
        yield from self._holders.get(snapshot.id, ())
        if snapshot.folder and is_locked(snapshot.folder):
            yield "process"

    def is_idle(self, snapshot: Snapshot) -> bool:
        return not any(self.holders(snapshot))

    def is_idle_in_memory(self, snapshot: Snapshot) -> bool:
        """Whether, as far as we know, only predictors that are not using it hold it."""
        busy = [models[snapshot.id] for models in self.loaded.values() if snapshot.id in models]
        if not busy or any(busy):
            return False
        theirs = self.leases_in_memory.values()
        others = (h for h in self.holders(snapshot) if not any(h in leases for leases in theirs))
        return next(others, "") == "process"

    def is_of_no_use(self, stale: Snapshot) -> bool:
        """The sound files of a damaged snapshot spare a download when it is healed."""
        return not (stale.damaged and self.by_source[stale.source].awaits_healing(stale.version))

    def is_in_memory(self, name: str) -> bool:
        return any(name in names for names in self.names_in_memory.values())

    def _model(self, source: str) -> Model:
        if source not in self.by_source:
            self.by_source[source] = Model()
        return self.by_source[source]

    def _make_current(self, model: Model, snapshot: Snapshot) -> None:
        if (earlier := model.current.get(snapshot.version)) is snapshot:
            return
        _move(Mark.CURRENT, earlier, snapshot)
        model.current[snapshot.version] = snapshot
        self.stale.discard(snapshot)
        if earlier:
            self.stale.add(earlier)


def _move(mark: Mark, old: Snapshot | None, new: Snapshot | None) -> None:
    mark.move(old.folder if old else None, new.folder if new else None)
