"""The prefixes of `--allow-source`. An address is compared part by part, and never as text."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from .errors import Forbidden
from .locations import (
    BucketLocation,
    HubLocation,
    LocalLocation,
    Location,
    RegistryLocation,
    WebLocation,
    parse_location,
)

_ORGANISATION = re.compile(r"hf://([\w.-]+)/*", re.IGNORECASE | re.ASCII)
# Some server or library reads each of these as a step upwards or as a separator.
_MAY_LEAD_OUT = re.compile(r"(^|/)[.\s]*\.\.[.\s]*(/|;|$)|\\|%[0-9a-f]{2}", re.IGNORECASE)


@dataclass(frozen=True)
class Prefix:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    def covers(self, location: Location) -> bool:
        own, parts = _parts(self.location), _parts(location)
        return parts[: len(own)] == own and not _MAY_LEAD_OUT.search(_path(location))


def parse_prefix(text: str, base: Path = Path()) -> Prefix:
    if organisation := _ORGANISATION.fullmatch(text.strip()):
        return Prefix(HubLocation(organisation[1]))
    return Prefix(parse_location(text, base))


def check_allowed(location: Location, prefixes: Iterable[Prefix]) -> None:
    """It follows a local path's links, so it may block."""
    if not (prefixes := list(prefixes)):
        raise Forbidden("this sidecar takes no sources at run time: start it with --allow-source")
    if not any(prefix.covers(location) for prefix in prefixes):
        raise Forbidden(
            f"{str(location)!r:.200} is not plainly under {' or '.join(map(str, prefixes[:10]))}: "
            "give an address there, or start the sidecar with another --allow-source"
        )


def _parts(location: Location) -> list[object]:
    """Where it is, and then the steps of its path."""
    match location:
        case LocalLocation():
            return ["file", *Path(os.path.realpath(location.path)).parts]
        case BucketLocation():
            place = location.scheme, location.endpoint, location.bucket
            return [place, *filter(None, location.key.split("/"))]
        case HubLocation():
            pinned = [] if location.revision == "main" else [location.revision]
            return ["hf", *location.repo.split("/"), *pinned]
        case WebLocation():
            steps = location.path.removesuffix("/").split("/")
            return [location.origin, *steps, *([("?", location.query)] if location.query else [])]
        case RegistryLocation():
            return ["models", *filter(None, [location.name])]


def _path(location: Location) -> str:
    """An escape that is left once a web address has been decoded would be decoded again."""
    match location:
        case WebLocation():
            return unquote(location.path.lower().replace("%2f", "\\"))
        case HubLocation():
            return f"{location.repo}/{location.revision}"
        case _:
            return str(location)
