"""What the sidecar says about itself as a whole. Nothing here walks the cache."""

from collections.abc import Iterable

from ..contract.wire import Stats
from ..service.shelf import Shelf


def stats(shelf: Shelf) -> Stats:
    counters = shelf.counters
    return {
        "disk": shelf.cache.usage(),
        "hits": counters.disk.hits + counters.memory.hits,
        "memory_hits": counters.memory.hits,
        "misses": counters.disk.misses,
        "evictions": counters.disk.evictions,
        "fetches": counters.fetches,
        "bytes_fetched": counters.fetched.bytes,
        "bytes_saved": counters.bytes_saved,
        "polls": counters.polls,
        "oldest_check": shelf.poller.oldest_check,
        "models": shelf.index.models_present,
        "leases": len(shelf.leases),
        "pins": len(shelf.table.pins),
        "refresh_blocked": len(refresh_blocked(shelf)),
        "predictors": [report.summary for report in shelf.predictors.reports()],
    }


def outdated(shelf: Shelf) -> set[str]:
    """The models of which the sidecar or a predictor serves another revision than it should."""
    return _served(shelf, shelf.table.behind) | shelf.reports.outdated()


def refresh_blocked(shelf: Shelf) -> set[str]:
    """Those of them whose new revision has no room, on disk or in memory."""
    return blocked_on_disk(shelf) | shelf.reports.without_room()


def blocked_on_disk(shelf: Shelf) -> set[str]:
    return _served(shelf, shelf.table.without_room)


def _served(shelf: Shelf, names: Iterable[str]) -> set[str]:
    return {name for name in names if shelf.table.serving(name, None)}
