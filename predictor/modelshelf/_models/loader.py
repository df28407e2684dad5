"""Runs the runtime's loader on one revision's files, and finds out how large the model is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    CacheFull,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    ModelTooLarge,
)
from modelshelf_sidecar.contract.sizes import format_size
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._sidecar.lease_tree import Key, LeaseTree
from .._threads.pool import outside_pool_limit
from ..runtimes._base import RuntimeModel
from .cache import MemoryCache
from .config import Config
from .jobs import ModelInWorker
from .loaded import LoadedModel, base_of, explained, own_settings
from .meter import Growth, MemoryMeter
from .scheduler import Estimate, LoadScheduler, Turn
from .state import KeyState, RevisionState
from .wait_graph import wait_graph

_SMALL_SHARE = 12  # A model is small if its files are at most 1/12 of the budget.


@dataclass(eq=False)
class _RunningLoader:
    revision: RevisionState
    pause: Callable[[bool], AbstractContextManager[None]]
    needs: dict[Key, LoadedModel]
    has_ended: bool = False  # A task that it started can outlive it, with a copy of its context.


_running: ContextVar[_RunningLoader | None] = ContextVar("running loader", default=None)


@contextmanager
def waiting_for(key: KeyState, may_block: bool = True) -> Iterator[bool]:
    """Wraps every wait for a load. Gives True if the caller is itself a loader, and pauses that."""
    loader = _running.get()
    if loader is None or loader.has_ended:
        yield False
        return
    with loader.pause(may_block), wait_graph.waiting(loader.revision, key):
        yield True


def note_need(key: Key, loaded: LoadedModel) -> None:
    """If the caller is a loader, the model that it is loading needs this one."""
    if (loader := _running.get()) and not loader.has_ended:
        loader.needs[key] = loaded


class Loader:
    def __init__(
        self,
        config: Config,
        cache: MemoryCache,
        meter: MemoryMeter,
        scheduler: LoadScheduler,
        use: Callable[[Key], AbstractContextManager[LoadedModel]],
    ) -> None:
        self._use = use
        self._config, self._cache, self._meter, self._scheduler = config, cache, meter, scheduler
        self._runtime, self._budget = config.runtime, cache.budget
        self._last = (1, 1)  # the files' bytes and the size of the last model that was measured

    def estimate(
        self, files: LeaseTree, revision: RevisionState, replaces: LoadedModel | None
    ) -> Estimate:
        """How much room to make. It raises if no wait could make that much."""
        budget = self._budget
        budget.claim()
        at_least = 0 if self._config.size_of else files.bytes
        if revision.was_refused and revision.size:
            at_least = revision.size
        if at_least > budget.bytes:
            raise self._too_large(files, at_least)
        size = min(max(revision.size or self._guess(files, replaces), self._floor()), budget.bytes)
        if replaces and replaces.size + size > budget.bytes:
            raise CacheFull(
                f"{files} does not fit in memory beside version {replaces.files.version}, "
                "which goes on serving: raise memory_budget, or evict the model and load it again"
            )
        return Estimate(size, is_guess=revision.size is None, scratch=self._scratch(files))

    @contextmanager
    def loading(
        self, files: LeaseTree, revision: RevisionState, turn: Turn, check: Callable[[], None]
    ) -> Iterator[LoadedModel]:
        """Gives the model with its size. An adapter's base is held until the block has ended.

        `check` is called now and then during a load that can be stopped, and raises to stop it.
        """
        with explained(files):
            own = own_settings(files)
            self._runtime._check_environment(own.environment)
        with ExitStack() as held:
            open_it = partial(self._open, files, own, held)
            load = partial(self._load_and_measure, files, open_it, revision, turn, check)
            yield self._within_budget(files, own, revision, load)

    def _within_budget(
        self,
        files: LeaseTree,
        own: ModelSettings,
        revision: RevisionState,
        load_and_measure: Callable[[], tuple[LoadedModel, Growth]],
    ) -> LoadedModel:
        """One that is larger than the whole budget is unloaded again."""
        loaded, growth = load_and_measure()
        # A library takes memory of its own at its first use, which a second load does not count.
        is_built_in = self._runtime._is_built_in and not own.loader
        is_hidden = is_built_in and growth.with_imports > files.bytes
        if not self._config.size_of and (is_hidden or loaded.size > self._budget.bytes):
            self._cache.discard(loaded)
            loaded, _ = load_and_measure()
        revision.was_refused = loaded.size > self._budget.bytes
        if revision.was_refused:
            self._cache.discard(loaded)
            raise self._too_large(files, loaded.size)
        self._last = max(files.bytes, 1), loaded.size
        loaded.size = max(loaded.size, self._floor())
        return loaded

    def _load_and_measure(
        self,
        files: LeaseTree,
        open_it: Callable[[], RuntimeModel],
        revision: RevisionState,
        turn: Turn,
        check: Callable[[], None],
    ) -> tuple[LoadedModel, Growth]:
        with self._meter.loading(files.bytes) as growth, outside_pool_limit():
            running = _RunningLoader(revision, partial(self._paused, turn, growth), {})
            token = _running.set(running)
            try:
                with explained(files):
                    runner = open_it()
                if isinstance(runner, ModelInWorker):
                    growth = runner._wait_until_loaded(check)
                loaded = LoadedModel.of(runner, files, self._config.batching)
                del runner  # An error's traceback would keep it alive.
                flaw = loaded.flaw_shown_by_example()
            finally:
                running.has_ended = True
                _running.reset(token)
        loaded.growth, loaded.needs = growth.bytes, running.needs
        try:
            if flaw:
                raise flaw
            loaded.size = revision.size = self._size(loaded, growth)
        except ModelShelfError:
            self._cache.discard(loaded)
            raise
        return loaded, growth

    def _open(self, files: LeaseTree, own: ModelSettings, held: ExitStack) -> RuntimeModel:
        if not (self._runtime._is_built_in and (key := base_of(files, own))):
            return self._runtime._load(files, own)
        try:
            base = held.enter_context(self._use(key))
        except (ModelNotFound, BadRequest):
            raise InvalidModel(
                f"its base {key[0]!r} is not among the models here: add it under that name, as "
                "with --model NAME=ADDRESS, or write `base: NAME` into a modelshelf.yaml beside it"
            ) from None
        return self._runtime._load_on(base.runner, files, own)

    @contextmanager
    def _paused(self, turn: Turn, growth: Growth, may_block: bool) -> Iterator[None]:
        with self._meter.paused(growth), self._scheduler.paused(turn, may_block):
            yield

    def _size(self, loaded: LoadedModel, growth: Growth) -> int:
        if size_of := self._config.size_of:
            return loaded.size_by(size_of)
        size = max(loaded.files.bytes, growth.bytes)
        # A share of what several loads took together is too rough to refuse a model on.
        return size if growth.alone else min(size, self._budget.bytes)

    def _guess(self, files: LeaseTree, replaces: LoadedModel | None) -> int:
        """Scales the size of the revision it replaces, or else of the last model, by their files.

        The guess is never more than that model took, unless the files themselves are larger.
        """
        like_files, like_size = self._last
        if replaces:
            like_files, like_size = max(replaces.files.bytes, 1), replaces.size
        return min(files.bytes * like_size // like_files, max(like_size, files.bytes))

    def _scratch(self, files: LeaseTree) -> int:
        """Many loaders hold copies of the files' content while they build the model.

        For large models no room is made for that, or two that fit together would evict each other.
        """
        is_measured = self._meter.is_measured and not self._config.size_of
        is_small = files.bytes <= self._budget.bytes // _SMALL_SHARE
        return files.bytes * 3 // 2 if is_measured and is_small else 0

    def _floor(self) -> int:
        """The least that a model counts for, so that no more than `max_models` fit."""
        most = self._runtime._max_models
        return self._budget.bytes // most if most else 0

    def _too_large(self, files: LeaseTree, size: int) -> ModelTooLarge:
        return ModelTooLarge(
            f"{files} takes {format_size(size)}, "
            f"which is more than {self._budget}: raise memory_budget"
        )
