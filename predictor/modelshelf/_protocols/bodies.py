"""The JSON bodies of TensorFlow Serving, KServe and MLflow, and MLflow's CSV."""

import base64
import binascii
import csv
import io
import json
import re
from collections.abc import Collection
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest

from .payloads import Instances, Request, Table, are_records, as_columns

PREDICT_KEYS = ("instances", "inputs")
MLFLOW_KEYS = ("dataframe_split", "dataframe_records", *PREDICT_KEYS)
_BEFORE_THE_NAMES = re.compile(r"\A(?:[ \t]*\r?\n|sep=.\r?\n)*+")  # Excel reads a line like sep=;


def parse_json(body: bytes, **hooks: Any) -> Any:
    """With NaN and Infinity, as TensorFlow Serving has them."""
    try:
        return json.loads(body, **hooks)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def parse_body(body: bytes) -> Any:
    """JSON in which {"b64": …} stands for bytes."""
    return parse_json(body, object_hook=_bytes_or_entry) if b"b64" in body else parse_json(body)


def with_bytes(value: Any) -> Any:
    """The same for JSON that someone else has parsed."""
    if isinstance(value, dict):
        return _bytes_or_entry({key: with_bytes(inner) for key, inner in value.items()})
    return list(map(with_bytes, value)) if isinstance(value, list) else value


def from_base64(text: str | bytes) -> bytes:
    """As in TensorFlow Serving, blanks and padding do not matter, and any other letter does."""
    compact = b"".join((text.encode() if isinstance(text, str) else text).split()).rstrip(b"=")
    try:
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), validate=True)
    except binascii.Error:
        raise BadRequest(f"{text!r:.40} is not base64: use the alphabet with + and /") from None


def request_in(body: Any, keys: Collection[str]) -> Request:
    """`keys` are those under which the route takes its input."""
    if not isinstance(body, dict) or len(found := body.keys() & keys) != 1:
        raise BadRequest(f"send a JSON object with either {' or '.join(map(json.dumps, keys))}")
    value = body[key := found.pop()]
    method = body.get("method") or body.get("signature_name") or None
    parameters = body.get("parameters", body.get("params") if keys is MLFLOW_KEYS else None)
    return Request(_PAYLOADS[key](value), method, parameters)


def table_in_csv(body: bytes) -> Table:
    try:
        header, *rows = _lines(body.decode("utf-8-sig")) or [[]]
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadRequest(f"the body is not CSV in UTF-8: {error}") from None
    while len(header) > 1 and rows and not any(rows[-1]):  # A spreadsheet leaves such at its end.
        rows.pop()
    if len(header) > 1 and not all(map(any, rows)):
        raise BadRequest(
            f"row {list(map(any, rows)).index(False) + 1} is empty: remove it, "
            "or send JSON with nulls if it is meant to get an answer"
        )
    return Table(_columns(header, rows), is_text=True)


def _lines(text: str) -> list[list[str]]:
    """The line of names shows the separator, and whether a space follows it."""
    text = _BEFORE_THE_NAMES.sub("", text)
    names = text.partition("\n")[0]
    separator = max(",;\t", key=names.count)
    has_several = separator in names
    is_spaced = has_several and names.count(f"{separator} ") == names.count(separator)
    lines = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    return [line for line in lines if line[1:] or (line and (line[0].strip() or not has_several))]


def _bytes_or_entry(entry: dict[str, Any]) -> Any:
    is_bytes = len(entry) == 1 and isinstance(entry.get("b64"), str)
    return from_base64(entry["b64"]) if is_bytes else entry


def _instances(value: Any) -> Instances:
    if not isinstance(value, list):
        raise BadRequest('"instances" must be a list, with an entry for each example')
    return Instances(value)


def _records(value: Any) -> Table:
    return Table(as_columns(value)) if are_records(value) else _split({"data": value})


def _split(value: Any) -> Table:
    if not (isinstance(value, dict) and isinstance(rows := value.get("data"), list) and rows):
        raise BadRequest(
            'a data frame needs rows: send "dataframe_split": {"columns": […], "data": [[…]]}, '
            'or "dataframe_records": [{…}]'
        )
    rows = [row if isinstance(row, list) else [row] for row in rows]
    names = value.get("columns") or list(range(len(rows[0])))
    if not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
        raise BadRequest('"columns" must be a list of names')
    index = value.get("index")
    return Table(_columns(names, rows), index=index if isinstance(index, list) else None)


def _columns(names: list[Any], rows: list[list[Any]]) -> dict[Any, list[Any]]:
    if not rows:
        raise BadRequest("the table has no rows: send a line of names, and then one for each row")
    if len(set(names)) < len(names):
        raise BadRequest("two columns have the same name: keep one")
    for number, row in enumerate(rows, start=1):
        if len(row) != len(names):
            raise BadRequest(f"row {number} has {len(row)} values for {len(names)} columns")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


_PAYLOADS = {
    "instances": _instances,
    "inputs": lambda value: value,
    "dataframe_records": _records,
    "dataframe_split": _split,
}
