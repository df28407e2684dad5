"""Where models live. An address is read here, once; later code sees only these types."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from .digest import digest
from .errors import BadRequest

# Wide on purpose: `s3:/b`, `s3:b`, `s3//b` and `s4://b` must not pass for folders.
_MEANT_AS_URI = re.compile(r"[a-z][a-z0-9+.-]*:[/\\]|s3(?:[:;]|//)|[^/]*://", re.IGNORECASE)
_FILE = re.compile(r"file:(?://(?:localhost)?|(?!//))(/.*)", re.IGNORECASE)
_HOST = r"(?:[\w.-]+|\[[0-9a-f:]+\])"
_IN_BUCKET = r"(?P<bucket>[a-z0-9][\w.-]*)(?:/(?P<key>[^?]*))?"
_FLAGS = re.ASCII | re.IGNORECASE
_S3 = re.compile(
    rf"s3://(?:(?P<url>https?://{_HOST}(?::\d{{1,5}})?)/|(?P<host>{_HOST}:\d{{1,5}})/)?{_IN_BUCKET}",
    _FLAGS,
)
_CLOUD = re.compile(rf"(?P<scheme>gs|az)://{_IN_BUCKET}", _FLAGS)
# KServe puts a colon before the revision.
_HUB = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:[@:]([^\s?/.][^\s?]*?))?/*", _FLAGS)
# As MLflow reads it: a name may have an @ in it, and the last one begins the alias.
_REGISTRY = re.compile(r"models:/([^/:]*?)([/@][a-z0-9_-]+)?/*", re.IGNORECASE)
_WEB = re.compile(
    rf"(?P<scheme>https?)://(?:(?P<login>[^/?#]*)@)?(?P<host>{_HOST})(?::(?P<port>\d{{1,5}}))?"
    r"(?P<path>/[^?#]*)?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    _FLAGS,
)
_SIGNATURE = re.compile(r"(x-(amz|goog)-)?signature|sig", _FLAGS)
# What goes with a signature on S3, CloudFront, GCS and Azure, and changes when it is renewed.
_BESIDE_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|response-.*|x-id|(awsaccesskey|googleaccess|key-pair-)id|expires|policy"
    r"|s[eiprstv]|s(ip|pr|rt|dd|es)|sk([estv]|[ot]id|dutid)|s[acu]o?id|rsc[cdelt]",
    _FLAGS,
)
_TOKEN = re.compile(r"(access_|auth_|private_)?token|jwt", _FLAGS)
# It decides the keys of stored snapshots, so it does not grow with the formats.
_NAMES_A_MODEL = re.compile(
    r"\.(onnx|safetensors|gguf|bin|pt[2h]?|ckpt|keras|h5|tflite|joblib|pkl|[mt]ar|t?gz|zip)$",
    _FLAGS,
)
_MAX_URL = 16_000


@dataclass(frozen=True)
class LocalLocation:
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class BucketLocation:
    scheme: str  # s3, gs or az
    bucket: str
    key: str = ""
    endpoint: str | None = None

    def __str__(self) -> str:
        return f"{self.scheme}://" + "/".join(filter(None, (self.endpoint, self.bucket, self.key)))


@dataclass(frozen=True)
class HubLocation:
    repo: str
    revision: str = "main"

    def __str__(self) -> str:
        return f"hf://{self.repo}" + (f"@{self.revision}" if self.revision != "main" else "")


@dataclass(frozen=True)
class WebLocation:
    """`str()` leaves out the login and the query, which may be secrets."""

    origin: str
    path: str
    query: str = field(default="", repr=False)
    login: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.origin}{self.path}{'?…' if self.query else ''}"

    @property
    def url(self) -> str:
        return f"{self.origin}{self.path}?{self.query}".removesuffix("?")

    @property
    def identity(self) -> str:
        """The same when a signature is renewed, but not for `?id=1` and `?id=2`."""
        named = [(pair.partition("=")[0], pair) for pair in self.query.split("&") if pair]
        if any(_SIGNATURE.fullmatch(name) for name, _ in named):
            signing = _SIGNATURE.fullmatch, _BESIDE_SIGNATURE.fullmatch
            named = [(name, pair) for name, pair in named if not any(m(name) for m in signing)]
        if _NAMES_A_MODEL.search(self.path):  # Else a token may pick the file.
            named = [(name, pair) for name, pair in named if not _TOKEN.fullmatch(name)]
        return self.origin + self.path + (f"?{digest(named)}" if named else "")


@dataclass(frozen=True)
class RegistryLocation:
    name: str  # of a registered model, or empty for all of them
    follows: str = "/latest"  # or "@" and an alias, or "/" and a number or a stage in lower case

    def __str__(self) -> str:
        return f"models:/{self.name}{self.follows}".replace("//latest", "/")


Location = LocalLocation | BucketLocation | HubLocation | WebLocation | RegistryLocation


def parse_location(address: str | os.PathLike[str], base: Path = Path()) -> Location:
    """Reads a path or URI. A relative path starts at `base`."""
    text = os.fspath(address).strip()
    if file := _FILE.fullmatch(text):
        text = unquote(file[1])
    elif s3 := _S3.fullmatch(text):
        # Triton, whose spelling this is, takes a bare host:port for plain HTTP.
        endpoint = (s3["url"] or (f"http://{s3['host']}" if s3["host"] else "")).lower()
        return BucketLocation("s3", s3["bucket"], _key(s3), endpoint or None)
    elif cloud := _CLOUD.fullmatch(text):
        return BucketLocation(cloud["scheme"].lower(), cloud["bucket"], _key(cloud))
    elif hub := _HUB.fullmatch(text):
        return HubLocation(hub[1], unquote(hub[2] or "main"))
    elif registry := _REGISTRY.fullmatch(text):
        return _registry_location(registry)
    elif (web := _WEB.fullmatch(text)) and int(web["port"] or 0) <= 65535:
        return _web_location(web)
    elif not text or _MEANT_AS_URI.match(text):
        raise BadRequest(
            f"{_without_secrets(text)!r:.200} is not a known kind of address: use a local path, "
            "file:///path, s3://bucket/prefix, s3://host:port/bucket/prefix, gs://bucket/prefix, "
            "az://container/prefix, hf://org/repo[@revision], models:/name@alias or "
            "https://host/file; only the last takes credentials or a query"
        )
    return LocalLocation(parse_path(text, base))


def parse_repository(address: str | os.PathLike[str], base: Path = Path()) -> Location:
    location = parse_location(address, base)
    is_registered_model = isinstance(location, RegistryLocation) and location.name
    if is_registered_model or isinstance(location, HubLocation | WebLocation):
        raise BadRequest(f"{location} is one model, not a repository: {how_to_name(location)}")
    return location


def how_to_name(address: object) -> str:
    return f"name it with --model NAME={address} (in Python, models={{'NAME': '{address}'}})"


def with_secrets(location: Location) -> str:
    """An address that reads back as this location. It is not for showing."""
    if not isinstance(location, WebLocation):
        return str(location)
    return location.url.replace("://", f"://{location.login}@", 1 if location.login else 0)


def parse_path(path: str | os.PathLike[str], base: Path = Path()) -> Path:
    text = os.fspath(path).strip()
    if not text or "\0" in text or _MEANT_AS_URI.match(text):
        raise BadRequest(f"{_without_secrets(text)!r:.200} is not a local path")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise BadRequest(
            f"{text!a:.200} cannot be a path in this locale, whose encoding is {error.encoding}: "
            "check its spelling, and start with LC_ALL=C.UTF-8"
        ) from None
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


def origin_of(url: str) -> str:
    """Without a login, and without the scheme's own port."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    return f"{parts.scheme}://{host.removesuffix(':443' if parts.scheme == 'https' else ':80')}"


def escaped(part: str | bytes) -> str:
    """As a browser sends it: what is escaped already stays so."""
    return quote(part, safe="!#$%&'()*+,/:;=?@[]~")


def _key(match: re.Match[str]) -> str:
    parts = [part for part in (match["key"] or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise BadRequest(f"{match[0]!r:.200} has '.' or '..' in it: spell the prefix out")
    return "/".join(parts)


def _registry_location(match: re.Match[str]) -> RegistryLocation:
    name, follows = match[1], match[2] or "/latest"
    if not name.isprintable() or name.endswith("@") or (not name and (match[2] or "@")[0] == "/"):
        raise BadRequest(
            f"{match[0]!r:.200} is not complete: write it like models:/churn@champion, "
            "models:/churn/3 or, for all models, models:/@champion"
        )
    if follows.startswith("/") or follows.lower() == "@latest":
        word = follows[1:].lower()
        follows = f"/{(word.lstrip('0') or '0') if word.isdecimal() else word}"
    return RegistryLocation(name, follows)


def _web_location(match: re.Match[str]) -> WebLocation:
    if len(match[0]) > _MAX_URL or not match[0].isprintable():
        raise BadRequest(
            f"{_without_secrets(match[0])!r:.200} is over {_MAX_URL:,} characters long, "
            "or has a line break or the like in it: copy the address again"
        )
    try:
        origin = origin_of(f"{match['scheme']}://{match['host']}:{match['port'] or ''}".rstrip(":"))
    except ValueError:
        raise BadRequest(f"{match['host']!r:.200} is not a host: check the address") from None
    path, query = escaped(match["path"] or "/"), escaped(match["query"] or "")
    return WebLocation(origin, path, query, match["login"] or "")


def _without_secrets(address: str) -> str:
    return re.sub(r"\?.*", "?…", re.sub(r"(?<=//).*@", "…@", address, flags=re.S), flags=re.S)
