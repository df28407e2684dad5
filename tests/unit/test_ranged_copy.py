import asyncio
import threading
from types import SimpleNamespace

import psutil

from modelshelf_sidecar.base import threads
from modelshelf_sidecar.fetch.ranges import RangedCopy
from modelshelf_sidecar.sources.base import Access
from modelshelf_sidecar.store.blobs import BlobWriter
from support.helpers import until


def test_a_copy_that_fails_and_is_then_cancelled_closes_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "CACHE_FOLDER", pool := threads.Pool("busy", 1))
    writer, go = BlobWriter(blob := str(tmp_path / "blob"), 9, False, print), threading.Event()
    copy = RangedCopy(None, SimpleNamespace(size=9, access=Access.RANGES), writer, print)

    async def fail(work):
        writer.write(b"half", 0)
        raise OSError("the volume is full")

    async def main():
        busy = asyncio.create_task(pool.run(go.wait))
        copying = asyncio.create_task(copy.run(SimpleNamespace(run=fail)))
        await asyncio.sleep(0.01)
        copying.cancel()
        await asyncio.sleep(0.01)
        go.set()
        await asyncio.gather(busy, copying, pool.run(int), return_exceptions=True)

    asyncio.run(main())

    until(lambda: blob not in [file.path for file in psutil.Process().open_files()], seconds=2)
