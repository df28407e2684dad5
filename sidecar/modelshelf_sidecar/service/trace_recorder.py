"""Writes the requests to a CSV file, off their own path. It keeps that file and the one before."""

import asyncio
import csv
import time
from pathlib import Path

from ..base import threads
from ..base.logs import log
from ..contract.errors import BadRequest

COLUMNS = ("time", "model", "bytes")
MAX_BYTES = 256 << 20

_HEADER = ",".join(COLUMNS).encode() + b"\n"
_WRITE_SECONDS = 1
_MAX_UNWRITTEN = 200_000  # Past that its disk hangs, and memory matters more than the trace.


class TraceRecorder:
    def __init__(self, path: Path) -> None:
        self._path, self._older = path, path.with_name(f"{path.name}.1")
        self._rows: list[tuple[float, str, int]] = []
        self._is_failing = False
        try:
            for file in filter(Path.exists, (self._path, self._older)):
                _check_is_trace(file)
            self._write([])
        except OSError as error:
            raise BadRequest(
                f"cannot write the trace {path}: {error.strerror}; choose another file"
            ) from None

    def record(self, name: str, version: int | None, size: int) -> None:
        if len(self._rows) < _MAX_UNWRITTEN:
            self._rows.append((time.time(), name if version is None else f"{name}:{version}", size))

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            if self._rows:
                # A stop must not lose the rows that the flush has taken.
                await asyncio.shield(self.flush())

    async def flush(self) -> None:
        rows, self._rows = self._rows, []
        try:
            await threads.TRACE.run(self._write, rows)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("requests are missing from the trace: %s", error)
            self._is_failing = True

    def _write(self, rows: list[tuple[float, str, int]]) -> None:
        if self._path.exists() and self._path.stat().st_size >= MAX_BYTES:
            self._path.replace(self._older)
        with open(self._path, "a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow(COLUMNS)
            writer.writerows((f"{at:.3f}", _as_text(model), size) for at, model, size in rows)


def _check_is_trace(path: Path) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(len(_HEADER)) in (b"", _HEADER):
                return
    raise BadRequest(f"{path} is not a trace, and would be written over: choose another --trace")


def _as_text(name: str) -> str:
    """Quotes a name that a spreadsheet would run as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
