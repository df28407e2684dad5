"""How models and versions are spelled."""

import re
from datetime import UTC, datetime

from .errors import BadRequest

MAX_NAME_BYTES = 255
_MAX_VERSION = 10**18 - 1

_EMPTY_OR_HIDDEN_PART = re.compile(r"/[/.]")
_NUMBER = re.compile(r"v?(\d{1,18})", re.ASCII | re.IGNORECASE)
_DATE = re.compile(
    r"v?(\d{4}-\d\d-\d\d|\d{8}(?=T))"
    # Colons are awkward in folder names, so people write the time with dashes, or with nothing.
    r"(?:[T _-](\d\d)[:-]?(\d\d)(?:[:-]?(\d\d)(?:\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)


def is_name(name: str) -> bool:
    return (
        name.isprintable()
        and len(name.encode()) <= MAX_NAME_BYTES
        and not _EMPTY_OR_HIDDEN_PART.search(f"/{name}/")
    )


def parse_name(name: str) -> str:
    """The name without the trailing slash that a shell's completion leaves."""
    if isinstance(name, str) and is_name(bare := name.removesuffix("/")):
        return bare
    raise BadRequest(
        f"{name!r:.80} is not a model name: use at most {MAX_NAME_BYTES} bytes of printable text, "
        "in which no part is empty or starts with a dot"
    )


def version_number(folder: str) -> int | None:
    """The number that a folder's name stands for, or None if it is no version."""
    if number := _NUMBER.fullmatch(folder):
        return int(number[1])
    if not (date := _DATE.fullmatch(folder)):
        return None
    day, hour, minute, second, _ = date.groups("00")
    zone = (date[5] or "Z").upper()
    try:
        moment = datetime.fromisoformat(f"{day}T{hour}:{minute}:{second}{zone}").astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    return int(moment.strftime("%Y%m%d%H%M%S"))


def parse_version(version: int | str | None) -> int | None:
    """The number that a caller asks for, or None for the latest."""
    if isinstance(version, str):
        spelled = version.strip().removesuffix("/")
        if spelled.lower() == "latest":
            return None
        if (number := version_number(spelled)) is not None:
            return number
    elif version is None or (type(version) is int and 0 <= version <= _MAX_VERSION):
        return version
    raise BadRequest(
        f"{version!r:.80} is not a version: use a whole number (7, 007, v7), "
        "a date (2025-06-01) or 'latest'"
    )
