"""Where models live. An address is read here, once; later code sees only these two types."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from .errors import BadRequest

# Wide on purpose: `s3:/b`, `s3:b`, `s3//b` and `s4://b` must not pass for folders.
_MEANT_AS_URI = re.compile(r"[a-z][a-z0-9+.-]*:[/\\]|s3(?:[:;]|//)|[^/]*://", re.IGNORECASE)
_FILE = re.compile(r"file:(?://(?:localhost)?|(?!//))(/.*)", re.IGNORECASE)
_HOST = r"(?:[\w.-]+|\[[0-9a-f:]+\])"
_S3 = re.compile(
    rf"s3://(?:(?P<url>https?://{_HOST}(?::\d{{1,5}})?)/|(?P<host>{_HOST}:\d{{1,5}})/)?"
    r"(?P<bucket>[a-z0-9][\w.-]*)(?:/(?P<key>[^?]*))?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class LocalLocation:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class S3Location:
    bucket: str
    key: str = ""
    endpoint: str | None = None

    def __str__(self) -> str:
        return "s3://" + "/".join(filter(None, (self.endpoint, self.bucket, self.key)))


Location = LocalLocation | S3Location


def parse_location(address: str | os.PathLike[str], base: Path = Path()) -> Location:
    """Reads a path or URI. A relative path starts at `base`."""
    text = os.fspath(address).strip()
    if file := _FILE.fullmatch(text):
        text = unquote(file[1])
    elif s3 := _S3.fullmatch(text):
        return _s3_location(s3)
    elif not text or _MEANT_AS_URI.match(text):
        raise BadRequest(
            f"{_without_secrets(text)!r:.200} is not a known kind of address: use a local path, "
            "file:///path, s3://bucket/prefix or s3://host:port/bucket/prefix, "
            "with no credentials or query in it"
        )
    return LocalLocation(parse_path(text, base))


def parse_path(path: str | os.PathLike[str], base: Path = Path()) -> Path:
    text = os.fspath(path).strip()
    if not text or "\0" in text or _MEANT_AS_URI.match(text):
        raise BadRequest(f"{_without_secrets(text)!r:.200} is not a local path")
    # Links stay as they are, since their owner may point them elsewhere later.
    return (base / os.path.expanduser(text)).absolute()


def check_apart(cache_dir: Path, locations: Iterable[Location]) -> None:
    """Refuses a cache folder that would put our files among the user's, or theirs among ours."""
    cache = Path(os.path.realpath(cache_dir))
    for location in locations:
        if not isinstance(location, LocalLocation):
            continue
        source = Path(os.path.realpath(location.path))
        # A hidden folder is no part of any model, so ~/.cache may serve the source ~.
        among_models = cache.is_relative_to(source) and not any(
            part.startswith(".") for part in cache.relative_to(source).parts
        )
        if among_models or source.is_relative_to(cache):
            raise BadRequest(
                f"the cache folder {cache} and the local source {source} overlap, and "
                "nothing may be written to a source: choose a cache folder outside it"
            )


def _s3_location(match: re.Match[str]) -> S3Location:
    parts = [part for part in (match["key"] or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise BadRequest(f"{match[0]!r:.200} has '.' or '..' in it: spell the prefix out")
    # Triton, whose spelling this is, takes a bare host:port for plain HTTP.
    endpoint = match["url"] or (match["host"] and f"http://{match['host']}")
    return S3Location(match["bucket"], "/".join(parts), endpoint.lower() if endpoint else None)


def _without_secrets(address: str) -> str:
    return re.sub(r"\?.*", "?…", re.sub(r"(?<=//).*@", "…@", address, flags=re.S), flags=re.S)
