"""A progress bar for a call that may fetch, drawn from the sidecar's status of the model."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from modelshelf_sidecar.contract.errors import ModelShelfError

from .. import _calls
from .._transport import Transport

_POLL_SECONDS = 0.1


@contextmanager
def progress_bar(sidecar: Transport, name: str, version: int | None = None) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task, done = bar.add_task(name, total=None), threading.Event()

    def follow() -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(ModelShelfError):  # The call itself reports what is wrong.
                for fetch in sidecar.run(_calls.model(name))["fetches"]:
                    if version in (None, fetch["version"]):
                        bar.update(task, total=fetch["bytes"], completed=fetch["fetched"])

    threading.Thread(target=follow, daemon=True).start()
    with bar:
        try:
            yield
        finally:
            done.set()
