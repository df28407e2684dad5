"""A worker's log and warnings go through the predictor's log, which has the format and handlers."""

import copy
import io
import logging
import sys
import warnings
from typing import Any

from ..channel import Channel, Kind
from ..payloads import pack

log = logging.getLogger("modelshelf")

_shown: set[tuple[str, int]] = set()


class Forwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def install(self) -> None:
        logging.getLogger().addHandler(logging.NullHandler())  # Libraries would log signed URLs.
        log.handlers, log.propagate = [self], False
        if isinstance(sys.stdout, io.TextIOWrapper):  # A worker is killed, and never flushes.
            sys.stdout.reconfigure(line_buffering=True)
        warnings.showwarning = _show_once
        set_warning_filters()

    def emit(self, record: logging.LogRecord) -> None:
        plain = copy.copy(record)
        if record.exc_info:
            plain.exc_text = logging.Formatter().formatException(record.exc_info)
        plain.msg, plain.args, plain.exc_info = record.getMessage(), None, None
        self._channel.send(Kind.LOG, payload=pack(vars(plain)))


def set_warning_filters() -> None:
    """One filter in place of Python's five, since scikit-learn copies them for every tree."""
    if not sys.warnoptions:
        hidden: Any = DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning
        warnings.resetwarnings()
        warnings.simplefilter("ignore", hidden)


def _show_once(
    message: object, category: type, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    """Python forgets what it has shown whenever a library touches the filters."""
    if (filename, lineno) not in _shown:
        _shown.add((filename, lineno))
        log.warning("%s:%d: %s: %s", filename, lineno, category.__name__, message)
