"""The rules for updates: from what serves and what the source has, to what is to be done.

Nothing here does I/O, reads a clock or changes any state.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ...catalog.lookup import Outcome, Refusal
from ...catalog.revision import Revision
from ...contract.names import Version
from ...store.snapshot import Snapshot
from ..model_state import Change

# A flawed revision is passed over for this many polls after its pause. That must be enough for a
# lower version to be adopted, or each try of the flawed one would start its count again.
POLLS_WITHOUT_FLAWED = 3

Serving = Mapping[Version, Snapshot | None]  # the versions that are followed
Found = Mapping[Version, Outcome]


class Action(Enum):
    KEEP = auto()  # The source has what serves.
    WAIT = auto()  # It has something else, and what serves stays for now.
    ADOPT = auto()
    WITHDRAW = auto()


class Step(NamedTuple):
    version: Version
    action: Action
    outcome: Outcome


def after_refresh(serving: Serving, found: Found) -> list[Step]:
    """Someone has said that the source is ready, so what it has is taken at once."""
    return [Step(version, _action(version, serving, found), found[version]) for version in serving]


def after_poll(serving: Serving, seen_before: Mapping[Version, Change], found: Found) -> list[Step]:
    """An upload may be under way, so a change counts only when two polls in a row have seen it."""
    seen_now = changes(serving, seen_before, found)
    return list(_poll_steps(serving, seen_before, seen_now, found))


def changes(
    serving: Serving, seen_before: Mapping[Version, Change], found: Found
) -> dict[Version, Change]:
    """What the next poll is to compare with. A change that has stood still stays as it was."""
    seen = {}
    for version, snapshot in serving.items():
        if not _serves(snapshot, found[version]):
            before, now = seen_before.get(version), _change(snapshot, found[version])
            seen[version] = before if before and _is_same(before, now) else now
    return seen


def versions_to_look_up(serving: Serving, seen_before: Mapping[Version, Change]) -> set[Version]:
    """Also those that the last poll saw the labels name, in case newer ones have passed them."""
    seen = (change.version for change in seen_before.values() if change.version is not None)
    return {*serving, *seen}


def _poll_steps(
    serving: Serving,
    before: Mapping[Version, Change],
    now: Mapping[Version, Change],
    found: Found,
) -> Iterator[Step]:
    for step in after_refresh(serving, found):
        if step.action is Action.KEEP or _is_same(before.get(step.version), now[step.version]):
            yield step
        elif passed := _named_before(serving[step.version], before.get(step.version), step, found):
            yield Step(step.version, Action.ADOPT, passed)
        else:
            yield step._replace(action=Action.WAIT)


def _action(version: Version, serving: Serving, found: Found) -> Action:
    snapshot, outcome = serving[version], found[version]
    if _serves(snapshot, outcome):
        return Action.KEEP
    if isinstance(version, int) and _stays_for_a_label(snapshot, serving, found):
        return Action.WAIT
    if isinstance(outcome, Revision):
        return Action.ADOPT
    if version is None or snapshot is None:
        return Action.WAIT
    if isinstance(version, str):
        return Action.WITHDRAW if outcome.is_deletion else Action.WAIT
    # A cached copy outlasts a flawed upload, but a local model may be that very upload.
    is_lost = outcome.is_deletion or snapshot.path == outcome.local_path
    return Action.WITHDRAW if is_lost else Action.WAIT


def _is_same(before: Change | None, now: Change) -> bool:
    return before is not None and before.fingerprint == now.fingerprint


def _serves(snapshot: Snapshot | None, outcome: Outcome) -> bool:
    return snapshot is not None and isinstance(outcome, Revision) and outcome.is_in(snapshot)


def _stays_for_a_label(snapshot: Snapshot | None, serving: Serving, found: Found) -> bool:
    """What is cached for a label or the latest stays until that moves, or is gone itself."""
    if not snapshot or not snapshot.folder:
        return False
    named = (found[v] for v in serving if serving[v] is snapshot and not isinstance(v, int))
    return any(not (isinstance(outcome, Refusal) and outcome.is_deletion) for outcome in named)


def _change(snapshot: Snapshot | None, outcome: Outcome) -> Change:
    if isinstance(outcome, Refusal):
        return Change(str(outcome.error))
    # A log that grows beside the versions must not keep another version from standing still.
    is_same_version = snapshot and snapshot.version == outcome.version
    return Change(outcome.digest if is_same_version else outcome.own_digest, outcome.version)


def _named_before(
    old: Snapshot | None, change: Change | None, step: Step, found: Found
) -> Revision | None:
    """What the last poll saw a label or the latest name, if it is unchanged and now passed.

    Where versions come faster than polls, none would otherwise ever be seen twice.
    """
    if not (old and change) or change.version is None:
        return None
    passed, newest = found[change.version], step.outcome
    if not (isinstance(passed, Revision) and isinstance(newest, Revision)):
        return None
    is_on_the_way = old.version < passed.version < newest.version
    return passed if is_on_the_way and passed.own_digest == change.fingerprint else None
