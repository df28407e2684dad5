"""MLflow's MLmodel file. A flavor that has a built-in runtime is loaded without MLflow."""

import json
import posixpath
from typing import Any

from ..contract.errors import InvalidModel
from .files import ModelFiles
from .plain_yaml import read_yaml
from .record import Field, Given, NeedsSetup

NAME = "MLmodel"

# By flavor: the format, the key that names the file, and the file where there is no such key.
_FLAVORS = {
    "sklearn": ("sklearn", "pickled_model", "model.pkl"),
    "xgboost": ("xgboost", "data", "model.xgb"),
    "lightgbm": ("lightgbm", "data", "model.lgb"),
    "catboost": ("catboost", "data", "model.cb"),
    "onnx": ("onnx", "data", "model.onnx"),
    "pytorch": ("torch", "model_data", "data"),
    "transformers": ("transformers", "model_binary", "pipeline"),
    "sentence_transformers": ("sentence-transformers", "data", "model.sentence_transformer"),
}
_COLUMN_TYPES = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "str",
    "binary": "bytes",
    "datetime": "datetime64[ns]",
}
_EXAMPLE = "serving_input_example.json"


def read(files: ModelFiles, folder: str, wants_pyfunc: bool) -> Given:
    """`folder` is the one that has the MLmodel file."""
    try:
        return _read(files, folder, wants_pyfunc)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidModel(
            f"its {NAME} is not as MLflow writes it ({type(error).__name__}: {error}): "
            "log the model again"
        ) from None


def _read(files: ModelFiles, folder: str, wants_pyfunc: bool) -> Given:
    def find(path: str) -> str:
        return files.find(posixpath.join(folder, path), NAME)

    model = read_yaml(files, posixpath.join(folder, NAME))
    flavors, signature = model["flavors"], model.get("signature") or {}
    pyfunc = flavors.get("python_function") or {}
    # pyfunc does more with such a pipeline than to call it.
    wants_pyfunc |= not {"prompt_template", "inference_task"}.isdisjoint(
        flavors.get("transformers", ())
    )
    name = None if wants_pyfunc else next(filter(flavors.get, _FLAVORS), None)
    given: Given = {
        "inputs": _fields(signature, "inputs"),
        "outputs": _fields(signature, "outputs"),
    }
    given["declared_parameters"] = {p["name"]: p["default"] for p in _listed(signature, "params")}
    if (example := posixpath.join(folder, _EXAMPLE)) in files.paths:
        given["example"] = files.json(example)
    if code := pyfunc.get("code") or (name and flavors[name].get("code")):
        given["code_folders"] = (find(code),)
    if name is None:
        if not pyfunc:
            raise NeedsSetup(f"its flavors ({', '.join(flavors)}) need a loader=")
        return given | {"format": "mlflow", "file": folder}
    (format, key, usual), flavor = _FLAVORS[name], flavors[name]
    if name == "transformers":
        _check_has_weights(flavor)
        parts = (f"components/{part}" for part in flavor.get("components") or ())
        given["parts"] = {posixpath.basename(part): find(part) for part in parts}
        given["task"] = flavor.get("task")
        given["declared_parameters"] = (
            dict(pyfunc.get("config") or {}) | given["declared_parameters"]
        )
    elif name in ("sklearn", "xgboost", "lightgbm", "catboost"):
        given["method"] = pyfunc.get("predict_fn") or "predict"
        given["is_plain_catboost"] = flavor.get("model_type") == "CatBoost"
    return given | {"format": format, "file": find(flavor.get(key) or usual)}


def _check_has_weights(flavor: dict[str, Any]) -> None:
    if flavor.get("peft_adaptor") or (
        flavor.get("source_model_revision") and "model_binary" not in flavor
    ):
        raise InvalidModel(
            f"its {NAME} only refers to {flavor.get('source_model_name')} on the Hub: "
            "log the whole model, with save_pretrained=True and any adapter merged in"
        )


def _listed(signature: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return json.loads(signature.get(key) or "null") or []


def _fields(signature: dict[str, Any], key: str) -> tuple[Field, ...]:
    return tuple(map(_field, _listed(signature, key)))


def _field(entry: dict[str, Any]) -> Field:
    name = None if entry.get("name") is None else str(entry["name"])
    if entry["type"] == "tensor":
        tensor = entry["tensor-spec"]
        return Field(name, str(tensor["dtype"]), tuple(map(int, tensor["shape"])))
    return Field(name, _COLUMN_TYPES.get(entry["type"]), None, entry.get("required", True))
