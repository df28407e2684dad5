"""Reads a CSV of time, model and bytes, as the sidecar writes it or a spreadsheet saves it."""

import csv
import gzip
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from io import TextIOWrapper
from itertools import chain, islice
from math import isnan, nan
from operator import le
from pathlib import Path
from typing import NamedTuple, TextIO

from ...contract.errors import BadRequest
from ...contract.sizes import parse_size

MAX_REQUESTS = 20_000_000
MAX_LINE = 4096

_LINES_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.'’\s])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]0+)?")  # noqa: RUF001
_NUMBER = re.compile(r"\d{1,19}(?:[.,]\d{1,19})?(?:e\+?\d\d?)?", re.ASCII | re.IGNORECASE)


class Request(NamedTuple):
    model: str
    size: int


class _Table(NamedTuple):
    separator: str
    lines_above: int
    width: int
    model: int
    size: int
    time: int | None


def read_trace(path: Path) -> list[Request]:
    """In the order of their times, or of the file where those are not numbers or ISO dates."""
    try:
        with open(path, "rb") as raw:
            unpacked = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            return _requests(_lines(TextIOWrapper(unpacked, "utf-8-sig", newline="")))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadRequest(f"{path} is a damaged or cut gzip file: pack or copy it again") from None
    except OSError as error:
        raise BadRequest(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadRequest(f"{path} is not UTF-8 text: save it as CSV in UTF-8") from None
    except (BadRequest, csv.Error) as error:
        raise BadRequest(f"{path}: {error}") from None


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise BadRequest(f"a line has over {MAX_LINE:,} characters: is it the right file?")
        yield line


def _requests(lines: Iterator[str]) -> list[Request]:
    table = _find_table(first := list(islice(lines, _LINES_ABOVE_HEADER)))
    rows = csv.reader(
        chain(first[table.lines_above :], lines), delimiter=table.separator, skipinitialspace=True
    )
    request_for = cache(_request)  # A trace repeats few models many times.
    requests: list[Request] = []
    times = array("d")
    for row in rows:
        try:
            request = request_for(row[table.model], row[table.size])
        except (IndexError, BadRequest) as error:
            if _is_no_request(row):
                continue
            cause = error if isinstance(error, BadRequest) else "it lacks a model or its bytes"
            raise BadRequest(f"line {table.lines_above + rows.line_num}: {cause}") from None
        if len(row) > table.width and any(cell.strip() for cell in row[table.width :]):
            raise BadRequest(
                f"line {table.lines_above + rows.line_num} has more cells than the header: "
                f"put quotes around a value that has a {table.separator!r} in it"
            )
        requests.append(request)
        times.append(nan if table.time is None else _moment(row[table.time : table.time + 1]))
        if len(requests) > MAX_REQUESTS:
            raise BadRequest(f"it has over {MAX_REQUESTS:,} requests: replay a part of it")
    if not requests:
        raise BadRequest("it has no requests: record some with `modelshelf serve --trace FILE`")
    if any(map(isnan, times)) or all(map(le, times, times[1:])):
        return requests
    return [requests[index] for index in sorted(range(len(times)), key=times.__getitem__)]


def _find_table(lines: list[str]) -> _Table:
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = [cell.strip().lower() for cell in _cells(line, separator)]
            if {"model", "bytes"} <= {*names}:
                time = names.index("time") if "time" in names else None
                columns = names.index("model"), names.index("bytes"), time
                return _Table(separator, number + 1, len(names), *columns)
    for separator in _SEPARATORS:
        cells = _cells(next(filter(str.strip, lines), ""), separator)
        if len(cells) == 3 and not isnan(_moment(cells)):
            return _Table(separator, 0, width=3, model=1, size=2, time=0)
    raise BadRequest("it has no header line: start it with time,model,bytes")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_no_request(row: Iterable[str]) -> bool:
    """An empty row, a comment, or the header again where files were joined."""
    cells = [text.lower() for cell in row if (text := cell.strip())]
    return not cells or cells[0].startswith("#") or {"model", "bytes"} <= {*cells}


def _request(model: str, size: str) -> Request:
    if not model.strip():
        raise BadRequest("it names no model: fill that in, or delete the line")
    return Request(model.strip(), _bytes(size.strip()))


def _bytes(text: str) -> int:
    if grouped := _GROUPED.fullmatch(text):  # Bytes are whole, so 1.234 has no decimal point.
        text = text.replace(grouped[1], "")
    if _NUMBER.fullmatch(text):
        if (number := Decimal(text.replace(",", "."))) == int(number):
            return int(number)
    else:
        with suppress(BadRequest):
            if not (size := parse_size(text)).percent:
                return size.bytes_of(0)
    raise BadRequest(f"{text!r:.40} is not a size: write whole bytes, or a size such as 1.5GB")


def _moment(cells: list[str]) -> float:
    text = cells[0].strip() if cells else ""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return nan
