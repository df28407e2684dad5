"""Random requests, uploads and restarts, beside a model of what should happen.

The shelf runs in this process, so that it can be told not to wait. Its folder, its locks and its
S3 server are real.
"""

import asyncio
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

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

from modelshelf import CacheFull, ModelInUse, ModelNotFound, ModelShelfError, ModelTooLarge
from modelshelf._sidecar.lease import take_lease
from modelshelf_sidecar.cache.disk_cache import CacheTiming
from modelshelf_sidecar.service.timing import Timing
from support.helpers import KiB, allocated, read
from support.shelf import Clock, RunningShelf

UNIT = 512 * KiB
UNITS = {"a": 1, "b": 1, "c": 1, "d": 2, "e": 2, "f": 3, "huge": 5}
UPDATED = ["a", "d"]  # These get more versions, and the others have only the first.
ROOM = 4
BUDGET = ROOM * UNIT + UNIT // 2  # The half is for records.

names = st.sampled_from(sorted(UNITS))
versions = st.sampled_from([None, None, 1, 2])
holds = st.sampled_from([None, "flock", "timed"])
picks = st.integers(0, 9)


class Upload(NamedTuple):
    name: str
    version: int
    serial: int = 0  # tells an overwritten version from what it was

    @property
    def key(self):
        return f"{self.name}/{self.version}/w"

    @property
    def files(self):
        return {"w": repr(self).encode().ljust(UNITS[self.name] * UNIT)}

    def is_at(self, path):
        with open(f"{path}/w", "rb") as file:
            return file.read(100).strip() == repr(self).encode()


class Reference:
    def __init__(self):
        self.source = {(name, 1): Upload(name, 1) for name in UNITS}
        self.cached = []  # the least recently used first
        self.serving = {}  # by name and version, which is None for the latest
        self.leased, self.pinned = [], set()

    def __eq__(self, other):
        return vars(self) == vars(other)

    def load(self, name, version):
        hit = (name, version) in self.serving
        upload = self.serving[name, version] if hit else self._swap(name, version)
        self.cached.remove(upload)
        self.cached.append(upload)
        return hit, upload

    def refresh(self, name):
        before, latest = self.serving.get((name, None)), self._swap(name, None)
        for version in self.numbered(name) - {latest.version}:
            if (name, version) not in self.source:
                del self.serving[name, version]
            elif self.serving[name, version] != self.source[name, version]:
                outcome(lambda: self._swap(name, version, keep=latest))  # noqa: B023
        return before != latest, latest.version

    def pin(self, name):
        if (name, None) not in self.serving:
            self._swap(name, None)
        changed = name not in self.pinned
        self.pinned.add(name)
        return changed

    def evict(self, name):
        its = [upload for upload in self.cached if upload.name == name]
        if any(map(self._is_held, its)):
            raise ModelInUse
        self._remove(its)
        return sorted({upload.version for upload in its})

    def tidy(self):
        stale = [upload for upload in self.cached if upload not in self.serving.values()]
        self._remove([upload for upload in stale if not self._is_held(upload)])

    def numbered(self, name):
        return {version for other, version in self.serving if other == name and version}

    def _swap(self, name, asked, keep=None):
        version = asked or max(version for other, version in self.source if other == name)
        if (upload := self.source.get((name, version))) is None:
            raise ModelNotFound
        if upload not in self.cached:
            self._make_room(upload, keep=(keep, self.serving.get((name, asked))))
        self.serving[name, version] = upload
        latest = self.serving.get((name, None))
        if asked is None or (latest and latest.version == version):
            self.serving[name, None] = upload
        return upload

    def _make_room(self, upload, keep):
        if UNITS[upload.name] > ROOM:
            raise ModelTooLarge
        staying = [*self.cached, upload]
        while sum(UNITS[other.name] for other in staying) > ROOM:
            idle = [other for other in staying[:-1] if not (self._is_held(other) or other in keep)]
            if not idle:
                raise CacheFull
            staying.remove(idle[0])
        self._remove([other for other in self.cached if other not in staying])
        self.cached.append(upload)

    def _remove(self, uploads):
        self.cached = [upload for upload in self.cached if upload not in uploads]
        self.serving = {key: u for key, u in self.serving.items() if u not in uploads}

    def _is_held(self, upload):
        is_latest = self.serving.get((upload.name, None)) == upload
        return upload in self.leased or (is_latest and upload.name in self.pinned)


def outcome(call):
    try:
        return call()
    except ModelShelfError as error:
        return type(error)


class ShelfMachine(RuleBasedStateMachine):
    def __init__(self, bucket, uri):
        super().__init__()
        self.bucket, self.reference, self.leases = bucket, Reference(), []
        self.scratch, self.clock, self.serial = tempfile.TemporaryDirectory(), Clock(), 0
        # It never tidies by itself, so that the reference knows when it does.
        timing = Timing(self.clock, CacheTiming(protection=0, longest_wait=0), tidy_seconds=3600)
        self.sidecar = RunningShelf(uri, Path(self.scratch.name), BUDGET, timing)
        self.run, self.at_last_start = self.sidecar.run, Reference()

    @property
    def shelf(self):
        return self.sidecar.shelf

    def teardown(self):
        self.sidecar.close()
        self.scratch.cleanup()
        changed = {upload for upload in self.reference.source.values() if upload.serial}
        self.bucket.delete(*(upload.key for upload in changed if upload.version > 1))
        self.bucket.put({u.key: Upload(u.name, 1).files["w"] for u in changed if u.version == 1})

    @rule(name=names, hold=holds)
    def load_latest(self, name, hold):
        self.load(name, None, hold)

    @rule(name=st.sampled_from(UPDATED), version=versions, hold=holds)
    def load(self, name, version, hold):
        expected = outcome(lambda: self.reference.load(name, version))
        seconds = 600 if hold == "timed" else None
        answer = outcome(lambda: self.run(self.shelf.load(name, version, seconds)))
        if not isinstance(answer, dict):
            assert answer == expected
            return
        hit, upload = expected
        assert (answer["hit"], answer["version"]) == (hit, upload.version)
        if hold:
            self.reference.leased.append(upload)
            self.leases.append((answer, upload, take_lease(answer) if hold == "flock" else None))

    @precondition(lambda self: self.leases)
    @rule(pick=picks)
    def release(self, pick):
        answer, upload, flock = self.leases.pop(pick % len(self.leases))
        self.reference.leased.remove(upload)
        if flock:
            flock.close()
        else:
            self.shelf.leases.end(answer["lease"]["id"])

    @rule(name=st.sampled_from(UPDATED), version=st.sampled_from([1, 2, 2]), refresh=st.booleans())
    def upload(self, name, version, refresh):
        self.serial += 1
        upload = self.reference.source[name, version] = Upload(name, version, self.serial)
        self.bucket.put({upload.key: upload.files["w"]})
        if refresh:
            self.refresh(name)

    @precondition(lambda self: len(self.reference.source) > len(UNITS))
    @rule(pick=picks)
    def roll_back(self, pick):
        seconds = sorted(key for key in self.reference.source if key[1] == 2)
        self.bucket.delete(self.reference.source.pop(seconds[pick % len(seconds)]).key)

    @rule(name=st.sampled_from([*UPDATED, "b", "huge"]))
    def refresh(self, name):
        expected = outcome(lambda: self.reference.refresh(name))
        answer = outcome(lambda: self.run(self.shelf.refresh(name)))
        is_answer = isinstance(answer, dict)
        assert expected == ((answer["changed"], answer["version"]) if is_answer else answer)

    @rule(name=names)
    def evict(self, name):
        expected = outcome(lambda: self.reference.evict(name))
        assert outcome(lambda: self.run(self.shelf.evict(name))) == expected

    @rule(name=names)
    def pin(self, name):
        expected = outcome(lambda: self.reference.pin(name))
        assert outcome(lambda: self.run(self.shelf.pin(name))) == expected

    @precondition(lambda self: self.reference.pinned)
    @rule(pick=picks)
    def unpin(self, pick):
        name = sorted(self.reference.pinned)[pick % len(self.reference.pinned)]
        self.reference.pinned.remove(name)
        assert self.run(self.shelf.unpin(name))

    @precondition(lambda self: self.reference != self.at_last_start)
    @rule()
    def restart(self):
        self.reference.tidy()
        self.run(self.shelf.cache.tidy())
        disk = self.shelf.cache.usage()
        self.sidecar.stop()
        self.sidecar.start()
        assert self.shelf.cache.usage() == disk
        self.at_last_start = deepcopy(self.reference)

    @rule(
        calls=st.lists(
            st.tuples(st.sampled_from(["load", "load", "refresh", "evict"]), names, versions),
            min_size=2,
            max_size=6,
        )
    )
    def call_at_once(self, calls):
        """Which of them comes first is open, so this checks what must hold for any order."""
        reference, shelf = self.reference, self.shelf
        could_serve = {*reference.serving.values(), *reference.source.values()}
        held = {upload for upload in reference.cached if upload in reference.leased}
        fetches, evictions = shelf.counters.fetches, shelf.counters.disk.evictions

        async def call(verb, name, version):
            if verb != "load":
                return await getattr(shelf, verb)(name)
            answer = await shelf.load(name, version)
            return read(answer["path"]), answer["version"]

        async def call_all():
            return await asyncio.gather(*(call(*one) for one in calls), return_exceptions=True)

        for (verb, name, version), answer in zip(calls, self.run(call_all()), strict=True):
            if isinstance(answer, BaseException):
                assert isinstance(answer, CacheFull | ModelTooLarge | ModelNotFound | ModelInUse)
            elif verb == "load":
                its = [u for u in could_serve if u.name == name and version in (None, u.version)]
                assert answer in [(upload.files, upload.version) for upload in its]
        if shelf.counters.disk.evictions == evictions:  # Callers that came together shared a fetch.
            wanted = {name for verb, name, _ in calls if verb != "evict"}
            missing = [u for u in reference.source.values() if u not in reference.cached]
            assert shelf.counters.fetches - fetches <= sum(u.name in wanted for u in missing)
        self._follow_the_shelf(could_serve | {*reference.cached})
        assert held <= {*reference.cached}

    def _follow_the_shelf(self, possible):
        """The reference takes over what the shelf has, and the two agree on an order of use."""
        reference, uploads = self.reference, {}
        for snapshot in sorted(self.shelf.index.snapshots.values(), key=lambda s: s.revision):
            [uploads[snapshot]] = [upload for upload in possible if upload.is_at(snapshot.path)]
            self.run(self._touch(snapshot))
        reference.cached = list(uploads.values())
        reference.serving = {key: uploads[snapshot] for key, snapshot in self._serving().items()}

    async def _touch(self, snapshot):
        self.shelf.cache.touch(snapshot)

    def _serving(self):
        keys = [(name, version) for name in UNITS for version in (None, 1, 2)]
        return {key: snapshot for key in keys if (snapshot := self.shelf.table.serving(*key))}

    @invariant()
    def time_passes(self):
        self.clock.now += 100  # so that no refusal is remembered in the next step

    @invariant()
    def the_same_revisions_serve(self):
        serving = self._serving()
        assert serving.keys() == self.reference.serving.keys()
        for key, upload in self.reference.serving.items():
            assert upload.is_at(serving[key].path)
        assert len(list(self.sidecar.folder.snapshots.iterdir())) == len(self.reference.cached)

    @invariant()
    def the_disk_is_within_the_ledger_and_the_budget(self):
        disk = self.shelf.cache.usage()
        assert disk["reserved"] == 0
        assert allocated(self.sidecar.folder.root) <= disk["used"] <= BUDGET

    @invariant()
    def what_is_leased_is_whole(self):
        for answer, upload, _ in self.leases:
            assert read(answer["path"]) == upload.files


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.heavy
def test_the_shelf_does_as_the_reference_does(s3):
    (bucket := s3.bucket()).put({u.key: u.files["w"] for u in Reference().source.values()})
    run_state_machine_as_test(
        lambda: ShelfMachine(bucket, f"s3://{s3.url}/{bucket.name}/models"),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
