"""The sidecar as a process: it starts, listens, and stops cleanly."""

import asyncio
import fcntl
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import uvloop

from .base.logs import log
from .base.tasks import cancel
from .catalog.catalog import Catalog
from .config.settings import Settings
from .contract.addresses import TcpAddress, UnixAddress
from .contract.locations import Location
from .contract.sizes import format_size
from .service.added import Allowance
from .service.shelf import Shelf
from .service.timing import Timing
from .service.trace_recorder import TraceRecorder
from .service.updates.poller import Polling
from .shared.descriptors import allow_more_descriptors
from .shared.http_server.guard import Guard
from .shared.http_server.listening import listen
from .sources import open_source
from .sources.base import Source
from .status.metrics import Metrics
from .status.models import ModelStatuses
from .status.page_data import LivePage
from .store.folder import CacheFolder
from .store.volume import explained_disk_errors
from .web.app import make_server
from .web.routes import Service

_GIL_SECONDS = 0.001  # how long a thread that parses a listing can keep a hit from its next step
_GC_THRESHOLD = 20_000  # objects; at the usual 700, one fetch of many files causes dozens
_SOCKET_CHECK_SECONDS = 0.5
_USUAL_TIMING = Timing()


def serve(
    settings: Settings,
    embedded: str | None = None,
    on_start: Callable[[], None] = lambda: None,
    timing: Timing = _USUAL_TIMING,
) -> NoReturn:
    """Serves until a signal comes or, when embedded, until the folder's last user has gone."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # libuv aborts if it is given 0 to 2.
        pass
    os.close(spare)
    os.umask(0o022)  # A predictor under any user must be able to read the models.
    allow_more_descriptors()
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_GIL_SECONDS)
    code = uvloop.run(_serve(settings, embedded, on_start, timing))
    logging.shutdown()
    os._exit(code)  # An ordinary exit would wait for threads that sit in a stalled request.


async def _serve(
    settings: Settings, embedded: str | None, on_start: Callable[[], None], timing: Timing
) -> int:
    stopping, started = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    guard = Guard(settings.token(), on_tcp=isinstance(settings.listen, TcpAddress))
    source_at = partial(open_source, retries=timing.requests)
    catalog = _open_catalog(settings, source_at)
    folder = CacheFolder(settings.cache_dir)
    folder.claim()

    async with AsyncExitStack() as stack:
        stack.callback(folder.release)
        polling = Polling(settings.refresh_interval, settings.poll_rate)
        trace = TraceRecorder(settings.trace) if settings.trace else None
        allowance = Allowance(settings.allow_source, source_at)
        shelf = Shelf(folder, catalog, polling, timing, trace, allowance=allowance)
        statuses = ModelStatuses(shelf)
        page = LivePage(shelf, statuses, str(settings.models or ""))
        service = Service(shelf, statuses, Metrics(shelf), page)
        log.addHandler(page.tail)
        # Listening comes first, so that a request during the start waits instead of failing.
        server = make_server(service, guard, started)
        address = await listen(stack, server, settings.listen, private=embedded is not None)
        if settings.ops_listen:
            server = make_server(service, None, started)
            log.info("probes and metrics at %s", await listen(stack, server, settings.ops_listen))
        stack.push_async_callback(shelf.stop)  # Before the listeners close: waiters get an answer.
        with explained_disk_errors():
            gc.disable()  # The start makes only objects that stay.
            await shelf.start(settings.disk_budget)
            budget = shelf.cache.budget
            folder.announce(
                {
                    "pid": os.getpid(),
                    "address": str(address),
                    "budget": budget,
                    "embedded": embedded,
                }
            )
        gc.freeze()  # A collection stops every hit, so it must not walk all the snapshots.
        gc.enable()
        started.set()
        on_start()
        if catalog.repository:
            log.info("serving the models in %s", catalog.repository)
        log.info("listening on %s, with %s in %s", address, format_size(budget), folder.root)

        warm_up = partial(_warm_up, service, settings.preload, settings.require_preload)
        shelf.background.start("preloading", warm_up)
        shelf.background.start("sampling the page's history", page.history.keep_sampling)
        if embedded is not None and isinstance(address, UnixAddress):
            _when_unused(folder.root, stopping)
            shelf.background.start(
                "watching the socket", partial(_when_unreachable, address, stopping)
            )
        folder_taken = shelf.maintenance.folder_taken
        ends = [asyncio.create_task(event.wait()) for event in (stopping, folder_taken)]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        await cancel(ends)
    log.info("stopped")
    return int(folder_taken.is_set())


def _open_catalog(settings: Settings, source_at: Callable[[Location], Source]) -> Catalog:
    return Catalog(
        source_at(settings.models) if settings.models else None,
        {name: source_at(model.location) for name, model in settings.model.items()},
        settings.name_depth,
        settings.ready_file,
        {name: model.selection for name, model in settings.model.items()},
    )


async def _warm_up(service: Service, preload: tuple[str, ...], is_required: bool) -> None:
    def say(obstacle: str | None = None) -> None:
        service.why_not_ready = obstacle

    if is_required:
        await service.shelf.maintenance.require(preload, on_obstacle=say)
        say()
        return
    try:  # A source's outage must not keep us from serving what is cached.
        await service.shelf.maintenance.preload(preload, on_outage=say)
    finally:
        say()


async def _when_unreachable(address: UnixAddress, stopping: asyncio.Event) -> None:
    """Its socket goes when the folder is deleted, and the predictors then start another."""
    with suppress(OSError):
        made = address.path.stat()
        while os.path.samestat(made, address.path.stat()):
            await asyncio.sleep(_SOCKET_CHECK_SECONDS)
    stopping.set()


def _when_unused(root: Path, stopping: asyncio.Event) -> None:
    """Each user holds a shared lock on the folder, which ends with it however it dies."""
    loop, descriptor = asyncio.get_running_loop(), os.open(root, os.O_RDONLY)

    def wait() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Kept to the end, so that a new user waits for it.
        with suppress(RuntimeError):  # the loop is closed: a signal was quicker
            loop.call_soon_threadsafe(stopping.set)

    threading.Thread(target=wait, daemon=True).start()
