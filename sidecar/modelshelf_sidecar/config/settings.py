"""The sidecar's settings. A flag beats a variable, and a variable beats the file."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.logs import Format, log, write_to_stderr
from ..contract.addresses import (
    DEFAULT_ADDRESS,
    Address,
    TcpAddress,
    is_loopback,
    parse_address,
    read_token,
)
from ..contract.allowed import Prefix
from ..contract.errors import BadRequest
from ..contract.locations import Location, RegistryLocation, check_apart, parse_path
from ..contract.owner import default_cache_dir
from ..contract.sizes import Size
from .file import Text, read_file
from .options import GATEWAY_OPTIONS, OPTIONS, NamedModel, Option

_BY_KEY = {option.key: option for option in OPTIONS + GATEWAY_OPTIONS}


@dataclass(frozen=True)
class Settings:
    models: Location | None = None
    model: Mapping[str, NamedModel] = field(default_factory=dict)
    allow_source: tuple[Prefix, ...] = ()
    name_depth: int = 1
    cache_dir: Path = field(default_factory=lambda: default_cache_dir("sidecar"))
    disk_budget: Size | None = None
    listen: Address = field(default_factory=lambda: parse_address(DEFAULT_ADDRESS))
    token_file: Path | None = None
    ops_listen: Address | None = None
    ready_file: str | None = None
    preload: tuple[str, ...] = ()
    require_preload: bool = False
    refresh_interval: float = 30
    poll_rate: float = 5
    trace: Path | None = None
    log_format: Format = "plain"

    def token(self) -> str | None:
        return read_token(self.token_file) if self.token_file else None


def load_settings(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    return checked(Settings(**read_settings(flags, environ, OPTIONS)))


def read_settings(
    flags: Mapping[str, Any], environ: Mapping[str, str], options: Iterable[Option]
) -> dict[str, Any]:
    """`flags` has the options' keys and "config"; a value of None is one not given."""
    config = flags.get("config") or environ.get("MODELSHELF_CONFIG", "").strip()
    path = parse_path(config) if config else Path()
    in_file = read_file(path, {key: _BY_KEY[key].repeated for key in _BY_KEY}) if config else {}
    _warn_of_typos(environ)
    given = {key: (f"{path}: {key}", text, path.parent) for key, text in in_file.items()}
    values = {option.key: one_setting(option.key, flags, environ, given) for option in options}
    return {key: value for key, value in values.items() if value is not None}


def read_and_start_log(flags: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """The log starts first, since reading can warn, and then takes the format that was read."""
    write_to_stderr(one_setting("log_format", flags, os.environ) or "plain")
    given = read_settings(flags, os.environ, options)
    write_to_stderr(given.get("log_format", "plain"))
    return given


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
    """Only a warning, since Kubernetes sets such variables for a Service named modelshelf."""
    for variable in environ:
        key = variable.lower().removeprefix("modelshelf_")
        if key != variable.lower() and variable not in (o.variable for o in _BY_KEY.values()):
            for close in difflib.get_close_matches(key, _BY_KEY, n=1, cutoff=0.8):
                log.warning("ignoring %r: did you mean %s?", variable, _BY_KEY[close].variable)


def checked(settings: Settings) -> Settings:
    if settings.models is None and not (settings.model or settings.allow_source):
        raise BadRequest(
            "there are no models to serve: give --models URI or --model NAME=URI, "
            "or set one of them as a variable or in the config file"
        )
    if isinstance(settings.models, RegistryLocation) and settings.name_depth != 1:
        raise BadRequest("the names in an MLflow registry have no folders: drop --name-depth")
    check_listen(settings)
    if settings.trace and settings.trace.resolve().is_relative_to(settings.cache_dir.resolve()):
        raise BadRequest("the cache folder takes no other files: put the trace outside it")
    named = (model.location for model in settings.model.values())
    check_apart(settings.cache_dir, filter(None, (settings.models, *named)))
    return settings


def check_listen(settings: Settings) -> None:
    listen = settings.listen
    if isinstance(listen, TcpAddress) and not is_loopback(listen.host) and not settings.token_file:
        raise BadRequest(
            f"other machines can reach {listen}, so it needs a token: "
            "give --token-file FILE, or listen on 127.0.0.1"
        )
