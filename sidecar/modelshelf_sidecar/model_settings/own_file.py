"""modelshelf.yaml, which a user writes."""

import difflib
import re
from collections.abc import Callable, Collection
from typing import Any

from .. import formats
from ..contract.durations import parse_duration
from ..contract.environments import parse_environment_name
from ..contract.errors import BadRequest, InvalidModel
from ..contract.names import parse_name
from .files import ModelFiles
from .plain_yaml import read_yaml
from .record import MAX_BATCH_DELAY, Given

FORMATS = (
    *("sklearn", "pickle", "skops", "xgboost", "lightgbm", "catboost", "onnx", "torch"),
    *("safetensors", "savedmodel", "transformers", "sentence-transformers", "torchserve", "mlflow"),
    "peft",
)
_OTHER_NAMES = {
    "scikit-learn": "sklearn",
    "joblib": "sklearn",
    "pytorch": "torch",
    "torchscript": "torch",
    "tensorflow": "savedmodel",
    "huggingface": "transformers",
}
_LOADER = re.compile(r"(\w+(?:[./]\w+)*?)(?:\.py)?:(\w+(?:\.\w+)*)")


def read(files: ModelFiles) -> Given:
    """The version's own file wins over the one beside the versions, key by key."""
    return (_read_one(files.beside) if files.beside else {}) | _read_one(files)


def _read_one(files: ModelFiles) -> Given:
    names = [name for name in files.top if formats.is_settings_file(name)]
    if len(names) > 1:
        raise InvalidModel(f"it has both {names[0]} and {names[1]}: keep one")
    given: Given = {}
    for written, value in read_yaml(files, names[0]).items() if names else ():
        key = re.sub("[- ]", "_", str(written).strip().lower())
        if key not in _KEYS:
            advice = _nearest(key, _KEYS)
            raise InvalidModel(f"its {names[0]} has the unknown key {written!r:.40}: {advice}")
        if key in given:
            raise InvalidModel(f"its {names[0]} sets {key} twice: keep one")
        try:
            given |= {} if value is None else {key: _KEYS[key](value)}
        except BadRequest as error:
            raise InvalidModel(f"its {names[0]} has `{key}: {value!s:.60}`: {error}") from None
    return given


def _nearest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose among {', '.join(known)}"


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadRequest("write one value there, not a list or a mapping")
    return str(value).strip()


def _word(value: Any) -> str:
    return re.sub("[_ ]", "-", _text(value).lower())


def _format(value: Any) -> str:
    if (name := _OTHER_NAMES.get(_word(value), _word(value))) not in FORMATS:
        raise BadRequest(f"there is no such format; {_nearest(name, FORMATS)}")
    return name


def _parameters(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRequest("write a mapping there, such as {top_k: 2}")
    return {str(name): default for name, default in value.items()}


def _loader(value: Any) -> str:
    if not (found := _LOADER.fullmatch(_text(value).removeprefix("./"))):
        raise BadRequest("write MODULE:FUNCTION, such as serve:load for `load` in serve.py")
    return f"{found[1].replace('/', '.')}:{found[2]}"


def _size(value: Any) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", _text(value)):
        raise BadRequest("write a whole number, at least 1")
    return int(value)


def _delay(value: Any) -> float:
    if (seconds := parse_duration(_text(value))) > MAX_BATCH_DELAY:
        raise BadRequest(f"that is over {MAX_BATCH_DELAY} seconds; write 5ms for milliseconds")
    return seconds


def _base(value: Any) -> str:
    return parse_name(_text(value))


_KEYS: dict[str, Callable[[Any], Any]] = {
    "format": _format,
    "file": _text,
    "method": _text,
    "task": _word,
    "parameters": _parameters,
    "example": lambda value: value,
    "loader": _loader,
    "environment": lambda value: parse_environment_name(_text(value)),
    "base": _base,
    "max_batch_size": _size,
    "max_batch_delay": _delay,
}
