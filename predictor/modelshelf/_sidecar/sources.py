"""`models=`, as the settings of an embedded sidecar."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.digest import digest
from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.locations import (
    Location,
    WebLocation,
    parse_location,
    parse_repository,
    with_secrets,
)
from modelshelf_sidecar.contract.names import parse_name

Models = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str] | Mapping[str, object]]

_PATTERNS = {"include", "exclude"}
# With other values of these, the same `models` are other models.
_NAMING_VARIABLES = ("MODELSHELF_NAME_DEPTH", "MODELSHELF_READY_FILE")
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"),
    "gs": ("STORAGE_EMULATOR_HOST",),
    "models": ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_WORKSPACE"),
    "hf": ("HF_ENDPOINT",),
    "az": tuple(
        f"AZURE_STORAGE_{name}"
        for name in ("CONNECTION_STRING", "ACCOUNT", "ACCOUNT_NAME", "SERVICE_ENDPOINT", "ENDPOINT")
    ),
}


class Sources(NamedTuple):
    flags: dict[str, Any]
    identity: str  # tells these models from others, and a renewed signature leaves it the same
    locations: list[Location]


def source_flags(models: Models) -> Sources:
    if isinstance(models, str | os.PathLike):
        location = parse_repository(models)
        flags: dict[str, object] = {"models": str(location)}
        return Sources(flags, identity(flags, [location]), [location])
    if not isinstance(models, Mapping) or not models:
        raise BadRequest("models= takes a repository's address, or a mapping of names to addresses")
    named = {parse_name(name): _named(model) for name, model in models.items()}
    named = {name: named[name] for name in sorted(named)}
    if any("=" in name for name in named):
        raise BadRequest("a name in models= cannot have '=' in it: choose another")
    locations = [location for location, _ in named.values()]
    entries = [
        {"name": name, "uri": with_secrets(at), **more} for name, (at, more) in named.items()
    ]
    lasting = [
        f"{name}={at.identity if isinstance(at, WebLocation) else at}{more or ''}"
        for name, (at, more) in named.items()
    ]
    return Sources({"model": entries}, identity({"model": lasting}, locations), locations)


def _named(model: Any) -> tuple[Location, dict[str, list[str]]]:
    """Its place, and its patterns."""
    given = dict(model) if isinstance(model, Mapping) else {"uri": model}
    address = given.pop("uri", None)
    patterns = {key: [p] if isinstance(p, str) else p for key, p in given.items() if p}
    are_texts = (
        isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
        for texts in patterns.values()
    )
    if not (
        isinstance(address, str | os.PathLike) and given.keys() <= _PATTERNS and all(are_texts)
    ):
        raise BadRequest(
            "a model in models= is an address, or {'uri': address, 'include': [patterns], "
            "'exclude': [patterns]}"
        )
    return parse_location(address), {key: sorted(patterns[key]) for key in sorted(patterns)}


def identity(flags: Mapping[str, object], locations: list[Location]) -> str:
    schemes = sorted({str(location).partition(":/")[0] for location in locations})
    endpoints = (name for scheme in schemes for name in _ENDPOINT_VARIABLES.get(scheme, ()))
    return digest(flags, [os.environ.get(name, "") for name in (*_NAMING_VARIABLES, *endpoints)])
