"""Random loads, releases, evictions, pins and restarts, beside a model of what should happen.

The shelf runs in this process, so that it can be told not to wait. Its folder, its locks and its
S3 server are real.
"""

import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from modelshelf import CacheFull, ModelInUse, ModelShelfError, ModelTooLarge
from modelshelf._sidecar.lease import take_lease
from modelshelf_sidecar.catalog.catalog import Catalog
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.contract.sizes import parse_size
from modelshelf_sidecar.service.shelf import Patience, Shelf
from modelshelf_sidecar.service.updates.poller import Polling
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.store.folder import CacheFolder
from support.helpers import KiB, allocated, content, read

UNIT = 512 * KiB
UNITS = {"a": 1, "b": 1, "c": 1, "d": 2, "e": 2, "f": 3, "huge": 5}
ROOM = 4
BUDGET = ROOM * UNIT + UNIT // 2  # The half is for records.
FILES = {name: {"w": content(name, units * UNIT)} for name, units in UNITS.items()}
names = st.sampled_from(sorted(UNITS))


class Reference:
    def __init__(self):
        self.cached = []  # the least recently used first
        self.leased, self.pinned = [], set()

    def load(self, name):
        hit = self._bring(name)
        self.cached.remove(name)
        self.cached.append(name)
        return hit

    def pin(self, name):
        self._bring(name)
        self.pinned.add(name)

    def evict(self, name):
        if self._is_held(name):
            raise ModelInUse
        evicted = [1] * self.cached.count(name)
        self.cached = [other for other in self.cached if other != name]
        return evicted

    def _bring(self, name):
        if name in self.cached:
            return True
        if UNITS[name] > ROOM:
            raise ModelTooLarge
        staying = [*self.cached, name]
        while sum(map(UNITS.get, staying)) > ROOM:
            idle = [other for other in staying[:-1] if not self._is_held(other)]
            if not idle:
                raise CacheFull
            staying.remove(idle[0])
        self.cached = staying
        return False

    def _is_held(self, name):
        return name in self.leased or name in self.pinned


def outcome(call):
    try:
        return call()
    except ModelShelfError as error:
        return type(error)


class ShelfMachine(RuleBasedStateMachine):
    def __init__(self, uri):
        super().__init__()
        self.uri, self.reference, self.leases = uri, Reference(), []
        self.runner, self.scratch = asyncio.Runner(), tempfile.TemporaryDirectory()
        self.start()

    def start(self):
        self.folder = CacheFolder(Path(self.scratch.name))
        self.folder.claim()
        catalog = Catalog(open_source(parse_location(self.uri)), {})
        patience = Patience(fresh_seconds=0, queue_seconds=0)
        self.shelf = Shelf(self.folder, catalog, patience, Polling(interval=0, rate=1))
        self.runner.run(self.shelf.start(parse_size(BUDGET)))

    def stop(self):
        self.runner.run(self.shelf.stop())
        self.folder.release()

    def teardown(self):
        self.stop()
        self.runner.close()
        self.scratch.cleanup()

    @rule(name=names, hold=st.sampled_from([None, "flock", "timed"]))
    def load(self, name, hold):
        expected = outcome(lambda: self.reference.load(name))
        seconds = 600 if hold == "timed" else None
        answer = outcome(lambda: self.runner.run(self.shelf.load(name, lease_seconds=seconds)))
        assert expected == (answer["hit"] if isinstance(answer, dict) else answer)
        if hold and isinstance(answer, dict):
            self.reference.leased.append(name)
            self.leases.append((answer, take_lease(answer) if hold == "flock" else None))

    @precondition(lambda self: self.leases)
    @rule(pick=st.integers(0, 9))
    def release(self, pick):
        answer, flock = self.leases.pop(pick % len(self.leases))
        self.reference.leased.remove(answer["name"])
        if flock:
            flock.close()
        else:
            self.shelf.leases.end(answer["lease"]["id"])

    @rule(name=names)
    def evict(self, name):
        expected = outcome(lambda: self.reference.evict(name))
        assert outcome(lambda: self.runner.run(self.shelf.evict(name))) == expected

    @rule(name=names)
    def pin(self, name):
        expected = outcome(lambda: self.reference.pin(name))
        assert outcome(lambda: self.runner.run(self.shelf.pin(name))) == expected

    @precondition(lambda self: self.reference.pinned)
    @rule(pick=st.integers(0, 9))
    def unpin(self, pick):
        name = sorted(self.reference.pinned)[pick % len(self.reference.pinned)]
        self.reference.pinned.remove(name)
        self.runner.run(self.shelf.pins.remove(name))

    @rule()
    def restart(self):
        disk = self.shelf.room.disk_stats()
        self.stop()
        self.start()
        assert self.shelf.room.disk_stats() == disk

    @invariant()
    def the_same_models_are_cached(self):
        serving = [name for name in UNITS if self.shelf.resolver.serving(name, None)]
        assert serving == sorted(self.reference.cached)
        assert len(list(self.folder.snapshots.iterdir())) == len(serving)

    @invariant()
    def the_disk_is_within_the_ledger_and_the_budget(self):
        disk = self.shelf.room.disk_stats()
        assert disk["reserved"] == 0
        assert allocated(self.folder.root) <= disk["used"] <= BUDGET

    @invariant()
    def what_is_leased_is_whole(self):
        for answer, _ in self.leases:
            assert read(answer["path"]) == FILES[answer["name"]]


@pytest.mark.timeout(600)
def test_the_shelf_does_as_the_reference_does(s3):
    (bucket := s3.bucket()).put({f"{name}/1/w": files["w"] for name, files in FILES.items()})
    run_state_machine_as_test(
        lambda: ShelfMachine(f"s3://{s3.url}/{bucket.name}/models"),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
