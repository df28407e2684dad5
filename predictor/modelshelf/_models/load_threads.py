"""The threads that misses and updates run in."""

from collections.abc import Callable
from functools import partial

from .._sidecar.lease_tree import Key
from .._threads.future import Future
from .._threads.pool import NO_LIMIT, ThreadPool

# This also limits how many models are leased, and so kept on disk, before they can be loaded.
THREADS_A_POOL = 64

Work = Callable[[], None]


class LoadThreads:
    """A model that is on disk never waits for a thread that is waiting for a download."""

    def __init__(self, is_on_disk: Callable[[Key], bool]) -> None:
        self._is_on_disk = is_on_disk
        self._any = ThreadPool("load", THREADS_A_POOL)
        self._from_disk = ThreadPool("load-from-disk", THREADS_A_POOL)
        self._unqueued = ThreadPool("load-now", NO_LIMIT)

    def start(self, key: Key, work: Work) -> None:
        """Only when all the usual threads are taken does it cost a question to the sidecar."""
        if not self._any.start_if_free(work):
            self._from_disk.start(partial(self._run_or_queue, key, work))

    def start_now(self, work: Work) -> None:
        """For work that another thread waits for. Those threads limit how many there are."""
        self._unqueued.start(work)

    def submit_now(self, work: Work) -> Future[None]:
        return self._unqueued.submit(work)

    def _run_or_queue(self, key: Key, work: Work) -> None:
        if self._is_on_disk(key):
            work()
        else:
            self._any.start(work)
