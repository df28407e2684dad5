"""A progress bar for a call that may fetch."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from modelshelf_sidecar.contract.errors import ModelShelfError

from .._sidecar import calls
from .._sidecar.transport import Transport

_POLL_SECONDS = 0.1


@contextmanager
def bar_for(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the bytes that have come, and of all."""
    if not sys.stderr.isatty():
        yield lambda *_: None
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
    task = bar.add_task(label, total=None)
    with bar:
        yield lambda done, total: bar.update(task, total=total or None, completed=done)


@contextmanager
def progress_bar(sidecar: Transport, name: str, version: int | None = None) -> Iterator[None]:
    """Drawn from the sidecar's status of the model."""
    done = threading.Event()

    def follow() -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(ModelShelfError):  # The call itself reports what is wrong.
                for fetch in sidecar.run(calls.model(name))["fetches"]:
                    if version in (None, fetch["version"]):
                        show(fetch["fetched"], fetch["bytes"])

    with bar_for(name) as show:
        if sys.stderr.isatty():
            threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            done.set()
