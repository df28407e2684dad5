"""What a TorchServe model says of itself, and what a config.properties says of it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.contract.locations import parse_path

MANIFEST = "MAR-INF/MANIFEST.json"

_MAX_BYTES = 16 << 20
_NUMBERS = ("batchSize", "maxBatchDelay", "minWorkers", "responseTimeout", "startupTimeout")
_MODELS = re.compile(r"^[ \t]*models[ \t]*[=: ]\s*(.*)", re.MULTILINE)

Properties = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by model, and then by version


class Settings(NamedTuple):
    manifest: dict[str, Any]
    own: dict[str, Any]  # its YAML file
    numbers: dict[str, int]  # under TorchServe's names


def read_properties(file: str | os.PathLike[str] | None) -> Properties:
    if file is None:
        return {}
    try:
        text = _text(path := parse_path(file))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text of at most 16 MiB"
        raise BadRequest(f"cannot read {path}: {cause}") from None
    text = re.sub(r"^[ \t]*[#!].*\n?", "", text, flags=re.MULTILINE)
    found = _MODELS.findall(re.sub(r"\\[ \t]*\n[ \t]*", "", text))
    if not found:
        return {}
    try:
        # Java escapes : and = when it writes such a file.
        models = json.loads(re.sub(r"\\([:=#!])", r"\1", found[-1]))
        for name, versions in models.items():
            for settings in versions.values():
                _numbers(settings, f"{name!r} in {path}")
    except InvalidModel as error:
        raise BadRequest(str(error)) from None
    except (ValueError, AttributeError, RecursionError):
        raise BadRequest(
            f'{path} has no models={{"NAME": {{"1.0": {{…}}}}}} in valid JSON: '
            "mend it, with a backslash at the end of each of its lines but the last"
        ) from None
    return dict(models)


def read_settings(folder: Path, properties: Properties, name: str | None = None) -> Settings:
    """As in TorchServe, the model's own file beats the properties."""
    try:
        manifest = json.loads(_text(folder / MANIFEST))
        model = manifest["model"]
        if not isinstance(model["handler"], str):
            raise TypeError
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InvalidModel(
            f"{folder} has no {MANIFEST} that names a handler: make it with torch-model-archiver"
        ) from None
    try:
        own = yaml.safe_load(_text(folder / model["configFile"])) if "configFile" in model else None
        own = dict(own or {})
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InvalidModel(
            f"line {line} of its {model['configFile']!r} is not valid YAML: {error.problem}"
        ) from None
    except (OSError, ValueError, TypeError, yaml.YAMLError, RecursionError):
        raise InvalidModel(
            f"its {model['configFile']!r} is missing, or is no YAML of settings"
        ) from None
    versions = properties.get(name or "") or properties.get(str(model.get("modelName")), {})
    default = next((v for v in versions.values() if v.get("defaultVersion")), {})
    listed = versions.get(str(model.get("modelVersion")), default)
    return Settings(
        manifest, own, _numbers(listed, "") | _numbers(own, repr(model.get("configFile")))
    )


def content_type(input: object) -> str:
    """The one under which TorchServe hands a handler this very kind of value."""
    if isinstance(input, bytes | bytearray):
        return "application/octet-stream"
    return "text/plain" if isinstance(input, str) else "application/json"


def _numbers(settings: Mapping[str, Any], where: str) -> dict[str, int]:
    """TorchServe takes 0 for not set."""
    given = {key: str(settings[key]).strip() for key in _NUMBERS if settings.get(key) is not None}
    for key, text in given.items():
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise InvalidModel(f"{key} of {where} is {text!r:.40}: give a whole number")
    return {key: int(text) for key, text in given.items() if int(text)}


def _text(path: Path) -> str:
    with open(path, encoding="utf-8-sig") as file:
        if len(text := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
            raise ValueError(path)
    return text
