"""MLServer's model-settings.json."""

import posixpath
from typing import Any

from ..contract.errors import InvalidModel
from .files import ModelFiles
from .record import MAX_BATCH_DELAY, Given

NAME = "model-settings.json"

# By the package of its `implementation`. None leaves the format to the model's other files.
_FORMATS = {
    "mlserver_sklearn": "sklearn",
    "mlserver_xgboost": "xgboost",
    "mlserver_lightgbm": "lightgbm",
    "mlserver_catboost": "catboost",
    "mlserver_huggingface": "transformers",
    "mlserver_mlflow": None,
}


def read(files: ModelFiles) -> Given:
    if not (home := files.nearest(NAME)):
        return {}
    try:
        return _read(home.json(NAME), files)
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidModel(f"its {NAME} is not as MLServer takes it ({error}): mend it") from None


def _read(settings: dict[str, Any], files: ModelFiles) -> Given:
    parameters = settings.get("parameters") or {}
    extra, implementation = parameters.get("extra") or {}, settings.get("implementation") or ""
    if (package := implementation.partition(".")[0]) and package not in _FORMATS:
        return {"custom_runtime": implementation}
    format = _FORMATS.get(package)
    given: Given = {"format": format, "takes_frames": parameters.get("content_type") == "pd"}
    if format == "transformers":
        given["task"] = f"{extra.get('task') or ''}{extra.get('task_suffix') or ''}" or None
    elif format:
        given["method"] = extra.get("predict_fn") or "predict"
    if uri := parameters.get("uri"):
        given["file"] = _file(uri, files)
    size, delay = (
        int(settings.get("max_batch_size") or 0),
        float(settings.get("max_batch_time") or 0),
    )
    if size > 1 and delay > 0:  # MLServer batches only with both.
        given |= {"max_batch_size": size, "max_batch_delay": min(delay, MAX_BATCH_DELAY)}
    return given


def _file(uri: str, files: ModelFiles) -> str | None:
    """A path may say where the model lay on the server, so only its end counts."""
    parts = posixpath.normpath(uri.removeprefix("file://")).split("/")
    for start in range(len(parts)):
        if (path := "/".join(parts[start:])) in files.paths or files.has_folder(path):
            return path
    return files.find(uri, NAME) if "." in parts[-1].strip(".") and "://" not in uri else None
