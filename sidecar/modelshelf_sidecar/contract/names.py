"""How models, versions and labels are spelled."""

import re
from datetime import UTC, datetime

from .errors import BadRequest

# What a caller asks for: a number, a label, or None for the latest.
Version = int | str | None

EVERY_VERSION = "*"  # for an eviction; no label is spelled so
MAX_NAME_BYTES = 255
MAX_LABEL_LENGTH = 100
_MAX_VERSION = 10**18 - 1

_EMPTY_OR_HIDDEN_PART = re.compile(r"/[/.]")
_NUMBER = re.compile(r"v?(\d{1,18})", re.ASCII | re.IGNORECASE)
# What starts with a digit, or with v and a digit and is no word, is a mistyped version.
_LABEL = re.compile(rf"(?!v[\d_-]*$)[a-z_][a-z\d_-]{{0,{MAX_LABEL_LENGTH - 1}}}", re.ASCII)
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


def is_label(word: str) -> bool:
    return bool(_LABEL.fullmatch(word)) and word != "latest" and version_number(word) is None


def parse_version(version: Version) -> Version:
    """A number, a label in lower case, or None for the latest."""
    if isinstance(version, str):
        spelled = version.strip().removesuffix("/").lower()
        if spelled == "latest":
            return None
        if (number := version_number(spelled)) is not None:
            return number
        if is_label(spelled):
            return spelled
    elif version is None or (type(version) is int and 0 <= version <= _MAX_VERSION):
        return version
    raise BadRequest(
        f"{version!r:.80} is not a version: use a whole number (7, 007, v7), "
        "a date (2025-06-01), 'latest' or a label such as 'canary'"
    )


def parse_label(label: str) -> str | None:
    """In lower case, or None for the latest."""
    word = label.strip().lower() if isinstance(label, str) else ""
    if word == "latest" or is_label(word):
        return None if word == "latest" else word
    raise BadRequest(
        f"{label!r:.80} is not a label: use up to {MAX_LABEL_LENGTH} of a-z, 0-9, - and _, "
        "in a word such as 'canary' that does not look like a version"
    )
