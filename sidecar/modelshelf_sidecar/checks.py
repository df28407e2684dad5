"""How the last question to each model's source went."""

import logging
import time
from dataclasses import dataclass, replace

from cachetools import LRUCache

from .catalog import Resolution
from .contract.errors import CacheFull, ModelShelfError, ModelTooLarge
from .contract.wire import Problem, problem

log = logging.getLogger(__name__)

REMEMBERED_NAMES = 100_000


@dataclass(frozen=True, slots=True)
class Check:
    at: float
    versions: list[int]
    held_below: int | None = None
    error: Problem | None = None


class Checks:
    def __init__(self) -> None:
        self.without_room: set[str] = set()
        self._checks: LRUCache[str, Check] = LRUCache(REMEMBERED_NAMES)

    def get(self, name: str) -> Check | None:
        return self._checks.get(name)

    def note_answer(self, name: str, found: Resolution, error: ModelShelfError | None) -> None:
        check = Check(time.time(), found.versions, found.held_below)
        self._note(name, check, error or found.passed_over)

    def note_failure(self, name: str, error: ModelShelfError) -> None:
        earlier = self.get(name) or Check(0, [])
        self._note(name, replace(earlier, at=time.time()), error)

    def _note(self, name: str, check: Check, error: ModelShelfError | None) -> None:
        earlier, check = self.get(name), replace(check, error=problem(error) if error else None)
        if error and check.error != (earlier and earlier.error):  # Once, and not at every poll.
            log.warning("cannot serve %r as its source has it: %s", name, error)
        self._checks[name] = check
        if isinstance(error, CacheFull | ModelTooLarge):
            self.without_room.add(name)
        else:
            self.without_room.discard(name)
