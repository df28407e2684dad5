"""A progress bar for a call that may fetch."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.names import Version

from .._progress_bar import bar_for
from .._sidecar import calls
from .._sidecar.transport import Transport

_POLL_SECONDS = 0.1


@contextmanager
def progress_bar(sidecar: Transport, name: str, version: Version = None) -> Iterator[None]:
    """Drawn from the sidecar's status of the model."""
    done = threading.Event()

    def follow() -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(ModelShelfError):  # The call itself reports what is wrong.
                for fetch in sidecar.run(calls.model(name))["fetches"]:
                    if not isinstance(version, int) or version == fetch["version"]:
                        show(fetch["fetched"], fetch["bytes"])

    with bar_for(name) as show:
        if sys.stderr.isatty():
            threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            done.set()
