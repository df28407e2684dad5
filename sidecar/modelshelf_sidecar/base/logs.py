"""The log: a line for each thing that happens, as text, as JSON, and for the page."""

import json
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal, TextIO, TypedDict

from ..shared.text import one_line

Kind = Literal["fetch", "eviction", "refresh", "failure"]
Format = Literal["plain", "json"]

_RECENT_LINES = 100
_LEVELS = {"modelshelf_sidecar": logging.INFO, "modelshelf": logging.INFO, "asyncio": logging.ERROR}

log = logging.getLogger("modelshelf_sidecar")

# Tasks inherit it, so a fetch knows what began it, however far up that was.
cause = ContextVar("cause", default="a request")


@contextmanager
def caused_by(what: str) -> Iterator[None]:
    token = cause.set(what)
    try:
        yield
    finally:
        cause.reset(token)


def event(kind: Kind, model: str, message: str, **facts: object) -> None:
    level = logging.WARNING if kind == "failure" else logging.INFO
    log.log(level, "%s", message, extra={"facts": {"event": kind, "model": model, **facts}})


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%F %T')} {record.levelname} {one_line(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        # A worker's traceback comes as text.
        if trace := self.formatException(record.exc_info) if record.exc_info else record.exc_text:
            line["traceback"] = trace
        return json.dumps(line)


_stderr = logging.StreamHandler()


def write_to_stderr(form: Format) -> None:
    """Ours alone: the libraries' logs can hold signed addresses."""
    _stderr.setFormatter(_Json() if form == "json" else _Plain())
    for name, level in _LEVELS.items():
        logging.getLogger(name).addHandler(_stderr)
        logging.getLogger(name).setLevel(level)


def write_to(stream: TextIO) -> None:
    _stderr.setStream(stream)


class Line(TypedDict):
    time: float
    event: str
    message: str


class Tail(logging.Handler):
    """The last lines, the newest first. No number of fetches pushes a failure out."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[Line] = deque(maxlen=_RECENT_LINES)
        self.failures: deque[Line] = deque(maxlen=_RECENT_LINES // 4)

    def emit(self, record: logging.LogRecord) -> None:
        kind = getattr(record, "facts", {}).get("event", record.levelname.lower())
        message = one_line(record.getMessage()[:2000])
        line: Line = {"time": record.created, "event": kind, "message": message}
        self.lines.appendleft(line)
        if record.levelno >= logging.WARNING:
            self.failures.appendleft(line)
