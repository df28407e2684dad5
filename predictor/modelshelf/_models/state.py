"""The manager's records: one for each key that callers ask for, and one for each revision."""

from dataclasses import dataclass, field
from typing import NamedTuple

from modelshelf_sidecar.shared.backoff import Clock, Failure, Failures
from modelshelf_sidecar.shared.bounded import BoundedDict

from .._sidecar.lease_tree import Key, LeaseTree, RevisionId
from .._threads.future import Future
from .._threads.locks import ForkSafeLock, PerKey
from .loaded import LoadedModel

_REMEMBERED_REVISIONS = 10_000


class Attempt(NamedTuple):
    """The revisions that a load was tried with."""

    revision: str | None = None  # None if the sidecar gave no files
    steps: tuple[tuple[Key, str], ...] = ()

    @classmethod
    def of(cls, files: LeaseTree | None) -> "Attempt":
        if files is None:
            return cls()
        steps = tuple((key, step.lease.revision) for key, step in files.all_steps())
        return cls(files.lease.revision, steps)

    def has(self, revision: str | None) -> bool:
        return revision == self.revision or any(revision == tried for _, tried in self.steps)


class LoadFailure(NamedTuple):
    """Why a key is not served by the revision that the sidecar has for it."""

    attempt: Attempt
    failure: Failure


class Waiter(NamedTuple):
    user: int
    retry_until: float  # If the sidecar is away, it is asked again until then for this caller.


@dataclass(eq=False)
class KeyState:
    """All that is known of one key, besides which model serves it: the cache knows that.

    `lock` is held for a whole miss or update, so that a key has one at a time. It guards
    `last_files`, and the manager's own lock guards the other fields.
    """

    key: Key
    failures: Failures[Attempt]  # only the last, so that another revision starts with no backoff
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    last_files: LeaseTree | None = None  # of the load under way, or of the last one
    waiters: dict[Future[LoadedModel], Waiter] = field(default_factory=dict)
    has_miss: bool = False
    is_miss_queued: bool = False  # No thread has taken the miss yet.
    is_updating: bool = False
    has_files: bool = False  # The sidecar has delivered the files for the miss.

    def __str__(self) -> str:
        return repr(self.key[0])

    @property
    def is_loading(self) -> bool:
        return self.has_miss or self.is_updating

    @property
    def last_failure(self) -> LoadFailure | None:
        return next((LoadFailure(*last) for last in self.failures.items()), None)


@dataclass(eq=False)
class RevisionState:
    """What earlier loads of one revision have shown.

    `lock` is held while it loads, since "latest" and its number are two keys for one model.
    """

    id: RevisionId
    failures: Failures[None]
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    size: int | None = None  # as it was last measured
    was_refused: bool = False  # That size was certain, and more than the budget.
    failed_as_step: bool = False  # An ensemble did not load because of it.

    def __str__(self) -> str:
        return repr(self.id[0])


class Revisions:
    """The state of every revision that is loading, and of the last ones that were."""

    def __init__(self, clock: Clock) -> None:
        self._states: PerKey[RevisionId, RevisionState] = PerKey(
            lambda revision: RevisionState(revision, Failures(1, clock))
        )
        self._recent: BoundedDict[RevisionId, RevisionState] = BoundedDict(_REMEMBERED_REVISIONS)

    def __getitem__(self, revision: RevisionId) -> RevisionState:
        state = self._recent[revision] = self._states[revision]
        return state

    def clear_failures(self, name: str) -> None:
        for state in self._states.values():
            if state.id[0] == name:
                state.failures.clear_all()
