"""Brings the right revision for each key into memory, once however many callers ask.

`ModelManager._load` shows a miss from top to bottom. An update takes the same path.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import inf

from modelshelf_sidecar.contract.errors import (
    InvalidModel,
    ModelInUse,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from modelshelf_sidecar.contract.names import Version
from modelshelf_sidecar.shared.backoff import Failures
from modelshelf_sidecar.shared.bounded import BoundedDict

from .._sidecar.calls import RECONNECT_BACKOFF, SIDECAR_AWAY
from .._sidecar.lease_tree import Key, LeaseTree
from .._sidecar.transport import Transport
from .._threads.deadline import NO_DEADLINE, Deadline
from .._threads.fork import after_fork
from .._threads.future import Future
from .._threads.locks import PerKey
from ..runtimes._interface import StepFailed
from .cache import ON_EVENT_LOOP, MemoryCache
from .config import Config
from .counters import LoadCounters
from .files import Candidate, FileSource
from .jobs import ModelInWorker
from .load_threads import LoadThreads
from .loaded import LoadedModel
from .loader import Loader, note_need, waiting_for
from .meter import MemoryMeter
from .scheduler import LoadScheduler
from .state import Attempt, KeyState, LoadFailure, Revisions, RevisionState, Waiter
from .wait_graph import wait_graph

log = logging.getLogger("modelshelf")

_REMEMBERED_FAILURES = 1000
_FLAWS = (InvalidModel, ModelTooLarge)  # errors of one revision, which another may not have


class _Outdated(Exception):
    """The sidecar has another revision for the key than the one that is loading."""


class ModelManager:
    def __init__(
        self, transport: Transport, config: Config, cache: MemoryCache, meter: MemoryMeter
    ) -> None:
        self.counters = LoadCounters()
        self._cache, self._timing, self._idle_timeout = cache, config.timing, config.idle_timeout
        self._keys: PerKey[Key, KeyState] = PerKey(
            lambda key: KeyState(key, Failures(1, config.timing.clock))
        )
        # A key's record lives while a load uses it. This keeps it on after a failure.
        self._failed: BoundedDict[Key, KeyState] = BoundedDict(_REMEMBERED_FAILURES)
        self._revisions = Revisions(config.timing.clock)
        self._files = FileSource(transport, config.runtime._steps, self._revisions)
        self._threads = LoadThreads(self._files.is_on_disk)
        self._scheduler = LoadScheduler(cache, meter, config)
        self._loader = Loader(config, cache, meter, self._scheduler, self.using)
        self._reset()
        after_fork(self, ModelManager._reset)

    def _reset(self) -> None:
        self._lock = threading.Condition()  # notified when a miss or an update ends
        for state in self._keys.values():
            state.waiters.clear()
            state.has_miss = state.is_miss_queued = state.is_updating = False

    # Loading one key

    def _load(self, state: KeyState, candidate: Candidate, patience: float = inf) -> LoadedModel:
        """Returns the model that now serves the key, acquired. The caller holds the key's lock."""
        key, me = state.key, threading.get_ident()
        # 1. Get the files from the sidecar, which fetches them if it must.
        files = state.last_files = self._files.lease(candidate)
        with self._only_load_of(files, state) as revision, self._cache.holding(key) as old:
            if loaded := self._cache.reuse(key, files, me):  # It is loaded already.
                files.close()
                return loaded
            revision.failures.raise_if_backing_off(None)
            # 2. Wait for a turn and for room, which unloads idle models.
            estimate = self._loader.estimate(files, revision, replaces=old)
            is_nested = partial(wait_graph.is_needed_by_a_loader, state)
            asked_at = time.monotonic()
            with self._scheduler.turn(str(files), estimate, is_nested) as turn, ExitStack() as held:
                # 3. Run the loader, and measure what the model takes.
                with self.counters.timed_load(asked_at):
                    check = partial(self._check_wanted, key, files, time.monotonic() + patience)
                    loaded = held.enter_context(self._loader.loading(files, revision, turn, check))
                # 4. Swap it in. The old model goes when its last call ends.
                self._cache.admit(key, loaded, turn.reservation, me)
        return loaded

    def _load_newest(self, state: KeyState, may_fall_back: bool) -> LoadedModel:
        """Loads what the sidecar has for the key, and remembers why if that fails."""
        state.last_files = None
        try:
            loaded = self._load_current(state)
        except ModelShelfError as error:
            self._record_failure(state, Attempt.of(state.last_files), error)
            if may_fall_back and isinstance(error, _FLAWS) and (lower := self._lower(state, error)):
                return lower
            raise
        self._clear_failure(state)
        return loaded

    def _load_current(self, state: KeyState) -> LoadedModel:
        """A load that hangs gives way to the revision that was published to replace it."""
        patience = self._timing.outdated
        candidate = Candidate(state.key, is_update=self._cache.serves(state.key))
        while True:
            try:
                return self._load(state, candidate, patience)
            except _Outdated:
                log.warning("gave up loading %s, which is out of date", state.last_files)
                state.last_files = None
                patience *= 2  # so that a slow model with frequent versions is loaded in the end

    def _check_wanted(self, key: Key, files: LeaseTree, not_before: float) -> None:
        if time.monotonic() >= not_before and self._files.is_outdated(key, files):
            raise _Outdated

    def _lower(self, state: KeyState, flaw: ModelShelfError) -> LoadedModel | None:
        """The first lower version that loads."""
        for candidate in self._files.fallbacks(state.key, state.last_files):
            with suppress(ModelShelfError):
                loaded = self._load(state, candidate)
                log.warning("%s is served by %s: %s", state, candidate, flaw)
                return loaded
        return None

    @contextmanager
    def _only_load_of(self, files: LeaseTree, state: KeyState) -> Iterator[RevisionState]:
        """Keeps other loads of this revision out. If the block fails, the files are let go."""
        revision = self._revisions[files.revision_id]
        with self._lock:
            state.has_files = True
        with ExitStack() as on_error:
            on_error.callback(files.close)
            with wait_graph.waiting(state, revision), revision.lock:
                try:
                    yield revision
                except _FLAWS as error:
                    revision.failures.record(None, error)
                    if isinstance(error.__cause__, StepFailed):
                        self._revisions[error.__cause__.revision_id].failed_as_step = True
                    raise
                revision.failures.clear_all()
            on_error.pop_all()

    def _record_failure(self, state: KeyState, attempt: Attempt, error: ModelShelfError) -> None:
        if isinstance(error, ModelNotFound):
            self._clear_failure(state)
            self._cache.forget(state.key)
            return
        with self._lock:
            state.failures.record(attempt, error)
            self._failed[state.key] = state
        self.counters.count_change()

    def _clear_failure(self, state: KeyState) -> None:
        with self._lock:
            state.failures.clear_all()
            self._failed.pop(state.key, None)

    # Misses

    def acquire(self, key: Key, user: int, deadline: Deadline) -> LoadedModel:
        """The key's model, loaded if need be. The caller must release it to the cache."""
        if loaded := self._cache.acquire(key, user):
            return loaded
        state, release = self._keys[key], partial(self._cache.release, user=user)
        with waiting_for(state) as is_nested:
            future = self._join_miss(state, Waiter(user, deadline.end or 0), is_nested)
            return deadline.wait(future, release, partial(self._why_late, state, deadline))

    @contextmanager
    def using(self, key: Key, deadline: Deadline = NO_DEADLINE) -> Iterator[LoadedModel]:
        """Within a loader, the model then stays for as long as the one that is being loaded."""
        loaded = self.acquire(key, user := threading.get_ident(), deadline)
        try:
            note_need(key, loaded)
            yield loaded
        finally:
            self._cache.release(loaded, user)

    async def acquire_async(self, key: Key, deadline: Deadline, retry_until: float) -> LoadedModel:
        """`acquire` for an event loop. A sidecar that is away is asked until `retry_until`."""
        if loaded := self._cache.acquire(key, ON_EVENT_LOOP):
            return loaded
        state, release = self._keys[key], partial(self._cache.release, user=ON_EVENT_LOOP)
        with waiting_for(state, may_block=False) as is_nested:
            future = self._join_miss(state, Waiter(ON_EVENT_LOOP, retry_until), is_nested)
            explain = partial(self._why_late, state, deadline)
            return await deadline.wait_async(future, release, explain)

    def preload(self, keys: list[Key]) -> None:
        """Loads all side by side. Each is released at once, since all may not fit together."""
        states, waiter = [self._keys[key] for key in keys], Waiter(ON_EVENT_LOOP, retry_until=0)
        futures = [self._join_miss(state, waiter, is_nested=False) for state in states]
        for future in futures:
            future.when_succeeded(partial(self._cache.release, user=ON_EVENT_LOOP))
        for state, future in zip(states, futures, strict=True):
            with waiting_for(state):
                future.result()

    def _join_miss(self, state: KeyState, waiter: Waiter, is_nested: bool) -> Future[LoadedModel]:
        """Starts the key's miss unless it is under way. Cancelling the future leaves it running."""
        self._cache.check_open()
        self.counters.count_miss()
        future: Future[LoadedModel] = Future()
        with self._lock:
            if is_nested and (state.is_miss_queued or not state.has_miss):
                # In a queue, it could be behind the very loads that are waiting for it.
                self._threads.start_now(partial(self._run_miss, state))
            elif not state.has_miss:
                self._threads.start(state.key, partial(self._run_miss, state))
            if not state.has_miss:
                state.has_miss = state.is_miss_queued = True
                state.has_files = False
            state.waiters[future] = waiter
        future.when_done(partial(self._leave_miss, state, future))
        return future

    def _leave_miss(self, state: KeyState, future: Future[LoadedModel]) -> None:
        with self._lock:
            state.waiters.pop(future, None)

    def _run_miss(self, state: KeyState) -> None:
        """Loads the key, and gives each waiting caller the model or the error."""
        with self._lock:
            if not state.is_miss_queued:  # Another thread has taken it.
                return
            state.is_miss_queued = False
        me, pause = threading.get_ident(), None
        while True:
            try:
                with state.lock:
                    self._cache.check_open()
                    loaded = self._cache.acquire(state.key, me, is_hit=False)
                    loaded = loaded or self._load_newest(state, may_fall_back=True)
            except BaseException as error:
                if not self._fail_waiters(state, error):
                    return
            else:
                self._answer_waiters(state, loaded)
                return
            time.sleep(pause := RECONNECT_BACKOFF.after(pause))

    def _answer_waiters(self, state: KeyState, loaded: LoadedModel) -> None:
        with self._lock:
            waiters, state.waiters, state.has_miss = state.waiters, {}, False
            self._lock.notify_all()
        futures = [future for future in waiters if future.begin()]
        # Each gets its hold before ours ends, so that no other load evicts the model in between.
        for future in futures:
            self._cache.share(loaded, waiters[future].user)
        self._cache.release(loaded, threading.get_ident())
        for future in futures:
            future.succeed(loaded)

    def _fail_waiters(self, state: KeyState, error: BaseException) -> bool:
        """Returns True if some callers still have time to wait for a sidecar that is away."""
        is_away, now = isinstance(error, SIDECAR_AWAY), time.monotonic()
        with self._lock:
            failed = [f for f, w in state.waiters.items() if not (is_away and now < w.retry_until)]
            for future in failed:
                del state.waiters[future]
            state.has_miss = are_some_left = bool(state.waiters)
            last = state.last_failure
            self._lock.notify_all()
        # If the sidecar gave no files, it has counted the failure itself.
        if isinstance(error, ModelShelfError) and last and last.attempt.revision:
            self.counters.count_failures(error.code, len(failed))
        for future in failed:
            if future.begin():
                future.fail(error)
        return are_some_left

    def _why_late(self, state: KeyState, deadline: Deadline) -> ModelShelfError | None:
        """The error for a caller whose timeout has passed, if the sidecar is what it waited for."""
        return None if state.has_files else self._files.not_delivered(state.key, deadline.timeout)

    # Updates

    def update(self, name: str) -> None:
        """Loads what the sidecar has now, for each key that serves the model or uses it."""
        keys = {*self.loading(), *(key for key, _ in self._cache.serving())}
        for key in {key for key in keys if key[0] == name}.union(self._ensembles_with(name)):
            self._update_and_wait(self._keys[key])
        for key in self._cache.behind_what_they_need():
            with suppress(ModelShelfError):  # It serves on as it was, and its status says why.
                self._update_and_wait(self._keys[key])

    def update_dependents(self) -> None:
        """In the background, for the models that need one that has been replaced."""
        for key in self._cache.behind_what_they_need():
            self.update_soon(key, None)

    def _update_and_wait(self, state: KeyState) -> None:
        with waiting_for(state):
            NO_DEADLINE.wait(self._threads.submit_now(partial(self._update, state)))

    def update_soon(self, key: Key, revision: str | None) -> None:
        """The same in the background, for a key that the sidecar has found to be out of date."""
        for outdated in (*self._ensembles_with(key[0]), key):
            state = self._keys[outdated]
            with self._lock:
                last = state.last_failure
                has_tried = last and (revision is None or last.attempt.has(revision))
                is_backing_off = last and has_tried and state.failures.backing_off(last.attempt)
                if not (state.is_updating or is_backing_off):
                    update = partial(self._update_in_background, state, revision)
                    self._threads.start(outdated, update)
                    state.is_updating = True

    def _update(self, state: KeyState) -> None:
        with state.lock, suppress(ModelNotFound):
            if self._cache.serves(state.key):
                loaded = self._load_newest(state, may_fall_back=False)
                self._cache.release(loaded, threading.get_ident())

    def _update_in_background(self, state: KeyState, revision: str | None) -> None:
        try:
            self._update(state)
        except ModelShelfError as error:
            log.warning("%s stays at the version that is loaded: %s", state, error)
        except BaseException as error:  # Without a backoff, each report would start it again.
            failure = ModelShelfError(f"the update failed with {error!r}: see the predictor's log")
            self._record_failure(state, Attempt(revision), failure)
            raise
        finally:
            with self._lock:
                state.is_updating = False
                self._lock.notify_all()

    def _ensembles_with(self, name: str) -> list[Key]:
        return [
            key
            for key, loaded in self._cache.serving()
            if any(step.name == name for _, step in loaded.files.all_steps())
        ]

    # Evicting, reporting and closing

    def evict(self, name: str, version: Version) -> None:
        """Unloads that version or all, and ends the model's backoff."""
        with self._lock:
            if any(state.has_miss and state.key[0] == name for state in self._keys.values()):
                raise ModelInUse(f"this predictor is loading {name!r}: evict it when that is done")
        keys = sorted({key for key, _ in self._cache.serving() if key[0] == name}, key=str)
        states = [self._keys[key] for key in keys]
        with ExitStack() as locks:  # They keep updates out, which would lease the files again.
            for state in states:
                locks.enter_context(state.lock)
            self._cache.evict(name, version, self._timing.room)
        self.clear_failures(name)

    def clear_failures(self, name: str) -> None:
        """Lets the next load of this model be tried at once."""
        self._revisions.clear_failures(name)

    def evict_unused(self) -> None:
        if self._idle_timeout:
            self._cache.evict_unused(self._idle_timeout, self._timing.clock())

    def loading(self) -> set[Key]:
        with self._lock:
            return {state.key for state in self._keys.values() if state.is_loading}

    def failures(self) -> dict[Key, LoadFailure]:
        """The failed loads, and the faults of loaded models in their workers."""
        faults = {
            key: LoadFailure(Attempt.of(loaded.files), fault)
            for key, loaded in self._cache.serving()
            if isinstance(runner := loaded.runner, ModelInWorker)
            if (fault := runner._last_fault())
        }
        with self._lock:
            states = self._failed.items()
            return faults | {key: last for key, state in states if (last := state.last_failure)}

    def wait_until_idle(self) -> None:
        """Waits for the loads and unloads that are under way, but not for one that hangs."""
        with self._lock:
            self._lock.wait_for(lambda: not self.loading(), self._timing.room)
        self._cache.wait_for_unloads(self._timing.room)
