"""How the last question to each model's source went."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from cachetools import LRUCache

from ..base import logs
from ..catalog.catalog import Resolution
from ..contract.errors import CacheFull, ModelShelfError, ModelTooLarge, UpstreamError
from ..contract.wire import Problem, problem
from ..shared.bounded import BoundedDict

REMEMBERED_NAMES = 100_000


@dataclass(frozen=True, slots=True)
class Check:
    at: float
    versions: list[int]
    held_below: int | None = None
    error: Problem | None = None


class Checks:
    def __init__(self, is_served: Callable[[str], bool]) -> None:
        self.failed: BoundedDict[str, None] = BoundedDict(1000)
        self.behind: set[str] = set()  # The source has something else, which cannot be served.
        self.without_room: set[str] = set()
        self._is_served = is_served
        self._slips: BoundedDict[tuple[str, str], None] = BoundedDict(10_000)
        self._checks: LRUCache[str, Check] = LRUCache(REMEMBERED_NAMES)

    def get(self, name: str) -> Check | None:
        return self._checks.get(name)

    def note_answer(self, name: str, found: Resolution, error: ModelShelfError | None) -> None:
        check = Check(time.time(), found.versions, found.held_below)
        self._note(name, check, error or found.passed_over)
        self._set_behind(name, bool(error or found.passed_over))

    def note_failure(self, name: str, error: ModelShelfError) -> None:
        earlier = self.get(name) or Check(0, [])
        self._note(name, replace(earlier, at=time.time()), error)
        if not isinstance(error, UpstreamError):  # An outage says nothing of what is there.
            self._set_behind(name, True)

    def note_slip(self, name: str, error: ModelShelfError) -> None:
        """A name or a version that the source lacks is no flaw of any model's."""
        if (slip := (name, str(error))) not in self._slips:
            self._slips[slip] = None
            self._log(name, error)

    def _log(self, name: str, error: ModelShelfError, verb: str = "serve") -> None:
        logs.note("failure", name, f"cannot {verb} {name!r}: {error}", code=error.code)

    def _set_behind(self, name: str, is_behind: bool) -> None:
        (self.behind.add if is_behind and self._is_served(name) else self.behind.discard)(name)

    def _note(self, name: str, check: Check, error: ModelShelfError | None) -> None:
        earlier, check = self.get(name), replace(check, error=problem(error) if error else None)
        if error and check.error != (earlier and earlier.error):  # Once, and not at every poll.
            self._log(name, error, "update" if self._is_served(name) else "serve")
        self._checks[name] = check
        if error:
            self.failed[name] = None
        else:
            self.failed.pop(name, None)
        if isinstance(error, CacheFull | ModelTooLarge):
            self.without_room.add(name)
        else:
            self.without_room.discard(name)
