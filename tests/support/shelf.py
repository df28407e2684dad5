"""The sidecar's inside, in the test's own process and on a clock that the test moves."""

import asyncio

from modelshelf_sidecar.catalog.catalog import Catalog
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.contract.sizes import parse_size
from modelshelf_sidecar.service.shelf import Shelf
from modelshelf_sidecar.service.updates.poller import Polling
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.store.folder import CacheFolder


class Clock:
    """Each reading is a little later than the last, as a real clock's is."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        self.now += 1e-6
        return self.now


class RunningShelf:
    """Its background tasks run only during `run`."""

    def __init__(self, models, cache, budget, timing):
        self._models, self._cache, self._budget, self._timing = models, cache, budget, timing
        self._runner = asyncio.Runner()
        # The runner's own `run` makes a repr of each result, and some hold whole models.
        self.run = self._runner.get_loop().run_until_complete
        self.start()

    def start(self):
        self.folder = CacheFolder(self._cache)
        self.folder.claim()
        catalog = Catalog(open_source(parse_location(self._models), self._timing.requests), {})
        self.shelf = Shelf(self.folder, catalog, Polling(interval=0, rate=1), self._timing)
        self.run(self.shelf.start(parse_size(self._budget)))

    def stop(self):
        self.run(self.shelf.stop())
        self.folder.release()

    def close(self):
        self.stop()
        self._runner.close()
