"""The sidecar's settings. A flag beats a variable, and a variable beats the file."""

import difflib
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from .config_file import Entry, Text, read_file
from .contract.addresses import (
    DEFAULT_ADDRESS,
    Address,
    TcpAddress,
    is_loopback,
    parse_address,
    read_token,
)
from .contract.durations import parse_duration
from .contract.errors import BadRequest
from .contract.locations import Location, check_apart, parse_location, parse_path, parse_repository
from .contract.names import parse_name
from .contract.owner import default_cache_dir
from .contract.sizes import Size, parse_size
from .logs import Format
from .selection import Selection, parse_selection

log = logging.getLogger(__name__)

MAX_NAME_DEPTH = 8
MIN_INTERVAL = 0.01


@dataclass(frozen=True)
class NamedModel:
    location: Location
    selection: Selection = field(default_factory=Selection)


@dataclass(frozen=True)
class Settings:
    models: Location | None = None
    model: Mapping[str, NamedModel] = field(default_factory=dict)
    name_depth: int = 1
    cache_dir: Path = field(default_factory=lambda: default_cache_dir("sidecar"))
    disk_budget: Size | None = None
    listen: Address = field(default_factory=lambda: parse_address(DEFAULT_ADDRESS))
    token_file: Path | None = None
    ops_listen: Address | None = None
    ready_file: str | None = None
    preload: tuple[str, ...] = ()
    refresh_interval: float = 30
    poll_rate: float = 5
    trace: Path | None = None
    log_format: Format = "plain"

    def token(self) -> str | None:
        return read_token(self.token_file) if self.token_file else None


@dataclass(frozen=True)
class Option:
    """One setting, from which its flag, its variable and its key all follow."""

    key: str
    metavar: str
    help: str
    parse: Callable[[Any, Path], object]  # from its text, and the folder that paths start at
    repeated: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"MODELSHELF_{self.key.upper()}"


def _named_models(entries: list[str | Entry], base: Path) -> dict[str, NamedModel]:
    models: dict[str, NamedModel] = {}
    for entry in entries:
        if isinstance(entry, str):
            name, equals, address = entry.partition("=")
            if not equals or "://" in name:
                raise BadRequest(
                    "each model needs a name: write NAME=URI, such as churn=s3://b/churn"
                )
            entry = {"name": name, "uri": address}
        name = parse_name(entry["name"].strip())
        if not entry["uri"].strip():
            raise BadRequest(f"{name!r} has no address: give it a uri")
        location = parse_location(entry["uri"], base)
        selection = parse_selection(entry.get("include", ()), entry.get("exclude", ()))
        model = NamedModel(location, selection)
        if models.setdefault(name, model) != model:
            raise BadRequest(f"{name!r} is given twice, with different addresses: keep one")
    return models


def _name_depth(text: str, _: Path) -> int:
    if text.strip() not in map(str, range(1, MAX_NAME_DEPTH + 1)):
        raise BadRequest(f"{text!r:.40} is not a whole number from 1 to {MAX_NAME_DEPTH}")
    return int(text)


def _interval(text: str, _: Path) -> float:
    seconds = 0 if text.strip().lower() in ("off", "never") else parse_duration(text)
    if 0 < seconds < MIN_INTERVAL:
        raise BadRequest(f"{text!r:.40} is too short: give at least 10ms, or 0 for no polling")
    return seconds


def _rate(text: str, _: Path) -> float:
    number = re.fullmatch(r"(\d{1,6}|\d{0,6}\.\d{1,6})( ?/ ?s)?", text.strip().lower(), re.ASCII)
    if not number or not float(number[1]):
        raise BadRequest(
            f"{text!r:.40} is not a number of listings a second: write it like 5 or 0.5, "
            "or turn polling off with a refresh interval of 0"
        )
    return float(number[1])


def _file_name(text: str, _: Path) -> str:
    if (name := text.strip()) in ("", ".", "..") or "/" in name:
        raise BadRequest(f"{text!r:.80} is not a plain file name, such as _SUCCESS")
    return name


def _log_format(text: str, _: Path) -> str:
    if (form := text.strip().lower()) not in get_args(Format):
        raise BadRequest(f"{text!r:.40} is no format of the log: write plain or json")
    return form


OPTIONS = (
    Option("models", "URI", "a repository: a folder or bucket prefix of models", parse_repository),
    Option("model", "NAME=URI", "one model by name; beats --models", _named_models, repeated=True),
    Option("name_depth", "N", "how many folders a name spans (default: 1)", _name_depth),
    Option("cache_dir", "DIR", "the cache folder (default: in the user's)", parse_path),
    Option(
        "disk_budget",
        "SIZE",
        "such as 20GiB, or 80% of the volume (default: half of the space it can have)",
        lambda text, _: parse_size(text),
    ),
    Option(
        "listen", "ADDRESS", f"HOST:PORT or unix:PATH (default: {DEFAULT_ADDRESS})", parse_address
    ),
    Option("token_file", "FILE", "holds the token that callers must send", parse_path),
    Option("ops_listen", "ADDRESS", "serves only probes and metrics, with no token", parse_address),
    Option(
        "refresh_interval",
        "TIME",
        "how often each model here is polled, or 0 for never (default: 30s)",
        _interval,
    ),
    Option("poll_rate", "N", "the most listings a second that polls make (default: 5)", _rate),
    Option("ready_file", "NAME", "a version is complete only with this file in it", _file_name),
    Option("trace", "FILE", "records the requests, for `modelshelf simulate`", parse_path),
    Option("log_format", "FORMAT", "plain (the default) or json", _log_format),
    Option(
        "preload",
        "NAME",
        "a model to fetch before /readyz says yes",
        lambda names, _: tuple(parse_name(name.strip()) for name in names),
        repeated=True,
    ),
)
_BY_KEY = {option.key: option for option in OPTIONS}


def load_settings(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """`flags` has the options' keys and "config"; a value of None is one not given."""
    config = flags.get("config") or environ.get("MODELSHELF_CONFIG", "").strip()
    path = parse_path(config) if config else Path()
    in_file = read_file(path, {option.key: option.repeated for option in OPTIONS}) if config else {}
    _warn_of_typos(environ)
    given = {key: (f"{path}: {key}", text, path.parent) for key, text in in_file.items()}
    values = {option.key: one_setting(option.key, flags, environ, given) for option in OPTIONS}
    return _checked(Settings(**{key: value for key, value in values.items() if value is not None}))


def one_setting(
    key: str,
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    in_file: Mapping[str, tuple[str, Text, Path]] | None = None,
) -> Any:
    """None if it is not set. `in_file` has each key's place, its text, and where paths start."""
    option = _BY_KEY[key]
    text: Text
    if flags.get(key) is not None:
        origin, text, base = option.flag, flags[key], Path()
    elif environ.get(option.variable, "").strip():
        origin, text, base = option.variable, environ[option.variable], Path()
    elif in_file and key in in_file:
        origin, text, base = in_file[key]
    else:
        return None
    if option.repeated and isinstance(text, str):
        text = [item for item in re.split(r"[,\r\n]", text) if item.strip()]
    try:
        return option.parse(text, base)
    except BadRequest as error:
        raise BadRequest(f"{origin}: {error}") from None


def _warn_of_typos(environ: Mapping[str, str]) -> None:
    """No more than a warning: Kubernetes sets such variables for a Service named modelshelf."""
    for variable in environ:
        key = variable.lower().removeprefix("modelshelf_")
        if key != variable.lower() and variable not in (option.variable for option in OPTIONS):
            for close in difflib.get_close_matches(key, _BY_KEY, n=1, cutoff=0.8):
                log.warning("ignoring %r: did you mean %s?", variable, _BY_KEY[close].variable)


def _checked(settings: Settings) -> Settings:
    if settings.models is None and not settings.model:
        raise BadRequest(
            "there are no models to serve: give --models URI or --model NAME=URI, "
            "or set one of them as a variable or in the config file"
        )
    listen = settings.listen
    if isinstance(listen, TcpAddress) and not is_loopback(listen.host) and not settings.token_file:
        raise BadRequest(
            f"other machines can reach {listen}, so it needs a token: "
            "give --token-file FILE, or listen on 127.0.0.1"
        )
    if settings.trace and settings.trace.resolve().is_relative_to(settings.cache_dir.resolve()):
        raise BadRequest("the cache folder takes no other files: put the trace outside it")
    named = (model.location for model in settings.model.values())
    check_apart(settings.cache_dir, filter(None, (settings.models, *named)))
    return settings
