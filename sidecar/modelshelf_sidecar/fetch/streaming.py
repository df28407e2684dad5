"""Copies a file whose size shows only at its end, reserving its space in steps."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any

from ..base.tasks import Threads, check_wanted
from ..sources.base import File, Source
from ..sources.retry import retrying
from ..store import partial as blob
from .blobs import Blobs, Meter

_threads = Threads(64, "stream")


async def stream(
    source: Source,
    file: File,
    blobs: Blobs,
    key: str,
    meter: Meter,
    make_room: Callable[[int], Coroutine[Any, Any, int]],
) -> int:
    """Returns its size. `make_room` takes the size that is needed, and gives what it got."""
    loop, room = asyncio.get_running_loop(), 0

    def copy() -> int:
        nonlocal room
        descriptor, at = blob.create(blobs.path(key), 0), 0
        try:
            with closing(source.read(file, 0, 0)) as pieces:
                for piece in pieces:
                    check_wanted()
                    if (end := at + len(piece)) > room:
                        room = asyncio.run_coroutine_threadsafe(make_room(end), loop).result()
                    blob.write(descriptor, piece, at)
                    meter.add(len(piece))
                    at = end
            blobs.note_whole(key, blob.finish(descriptor, at))
        finally:
            os.close(descriptor)
        return at

    return await _threads.run(lambda: retrying(copy))
