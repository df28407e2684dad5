"""Each setting: its names, its help, and how its text is read."""

import re
from collections.abc import Callable
from configparser import ConfigParser
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from ..base.logs import Format
from ..catalog.selection import Selection, parse_selection
from ..contract.addresses import DEFAULT_ADDRESS, parse_address
from ..contract.allowed import parse_prefix
from ..contract.durations import parse_duration
from ..contract.environments import parse_environments
from ..contract.errors import BadRequest
from ..contract.locations import (
    Location,
    RegistryLocation,
    parse_location,
    parse_path,
    parse_repository,
)
from ..contract.names import parse_name
from ..contract.sizes import parse_size
from .file import Entry

MAX_NAME_DEPTH = 8
MIN_INTERVAL = 0.01


@dataclass(frozen=True)
class NamedModel:
    location: Location
    selection: Selection = field(default_factory=Selection)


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


def split_named(text: str) -> tuple[str, str]:
    name, equals, address = text.partition("=")
    if not equals or "://" in name:
        raise BadRequest("each model needs a name: write NAME=URI, such as churn=s3://b/churn")
    return name.strip(), address


def _named_models(entries: list[str | Entry], base: Path) -> dict[str, NamedModel]:
    models: dict[str, NamedModel] = {}
    for entry in entries:
        if isinstance(entry, str):
            name, address = split_named(entry)
            entry = {"name": name, "uri": address}
        name = parse_name(entry["name"].strip())
        if not entry["uri"].strip():
            raise BadRequest(f"{name!r} has no address: give it a uri")
        location = parse_location(entry["uri"], base)
        if isinstance(location, RegistryLocation) and not location.name:
            raise BadRequest(
                f"{location} is a whole registry: name a model, or give it to --models"
            )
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


def _as_it_is(text: str, _: Path) -> str:
    return text.strip()


def _address(text: str, base: Path) -> str:
    return str(parse_address(text, base))


def _size(text: str, _: Path) -> str:
    parse_size(text)
    return text


def _duration(text: str, _: Path) -> float:
    return parse_duration(text)


def _count(text: str, _: Path) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text.strip()):
        raise BadRequest(f"{text!r:.40} is not a whole number from 1 to 999999")
    return int(text)


def _limit(text: str, _: Path) -> float:
    return 0 if text.strip().lower() in ("off", "never", "none") else parse_duration(text)


def _workers(text: str, _: Path) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text.strip()):
        raise BadRequest(f"{text!r:.40} is not a whole number: give 0 for no workers")
    return int(text)


def _yes_or_no(text: str, _: Path) -> bool:
    if (meant := ConfigParser.BOOLEAN_STATES.get(text.strip().lower())) is None:
        raise BadRequest(f"{text!r:.40} is neither true nor false: write one of those")
    return meant


OPTIONS = (
    Option("models", "URI", "a repository: a folder or bucket prefix of models", parse_repository),
    Option("model", "NAME=URI", "one model by name; beats --models", _named_models, repeated=True),
    Option(
        "allow_source",
        "PREFIX",
        "lets `modelshelf add` name addresses under it",
        lambda prefixes, base: tuple(parse_prefix(prefix, base) for prefix in prefixes),
        repeated=True,
    ),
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
    Option("require_preload", "", "stay unready until every preload has succeeded", _yes_or_no),
)
# Most are a Predictor's arguments. `serve` passes over them, so that one file can hold both.
GATEWAY_OPTIONS = (
    Option("sidecar", "URL", "a running sidecar, in place of --models", _address),
    Option("grpc_listen", "ADDRESS", "HOST:PORT for Open Inference over gRPC", parse_address),
    Option("access_log", "", "log a line for each request", _yes_or_no),
    Option("memory_budget", "SIZE", "for loaded models (default: half of the memory)", _size),
    Option("trust_code", "", "load formats that run code, such as pickles", _yes_or_no),
    Option("loader", "MODULE:FUNCTION", "your own function from a path to a model", _as_it_is),
    Option("runtime", "SERVER", "such as triton=localhost:8000,folder=served", _as_it_is),
    Option("device", "DEVICE", "cpu (the default), cuda or cuda:N", _as_it_is),
    Option("max_batch_size", "N", "joins up to N requests for a model into one call", _count),
    Option("max_batch_delay", "TIME", "how long one waits for others (default: 5ms)", _duration),
    Option("workers", "N", "processes that run the models (default: one for each core)", _workers),
    Option(
        "environment",
        "NAME=PYTHON",
        "another Python, for the models whose settings name it",
        parse_environments,
        repeated=True,
    ),
    Option("load_timeout", "TIME", "stops a load that takes longer (default: 10m)", _limit),
    Option("call_timeout", "TIME", "stops a call that takes longer (default: 5m)", _limit),
    Option("idle_timeout", "TIME", "unloads a model that nobody asks for (default: off)", _limit),
)
