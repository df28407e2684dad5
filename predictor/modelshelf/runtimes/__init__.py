"""Turns a model's files into something to call.

A runtime is a module with `load(files, options)`, imported when it is first needed.
"""

import importlib
import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from modelshelf_sidecar.contract.errors import InvalidModel, ModelShelfError

from .._sidecar.encoding import check_encodable
from .._threads.locks import ForkSafeLock
from ._options import inherited

__all__ = ["load"]

# By format. Each runtime's extra has its name.
_RUNTIMES = {
    "transformers": "transformers",
    "torch": "torch",
    "safetensors": "torch",
    "onnx": "onnx",
    "sklearn": "sklearn",
    "pickle": "sklearn",
    "xgboost": "xgboost",
    "savedmodel": "tensorflow",
    "torchserve": "torchserve",
}
_importing = ForkSafeLock()


def load(
    path: str | os.PathLike[str],
    module: Any = None,
    method: str | None = None,
    *,
    device: str | None = None,
    trust_code: bool | None = None,
) -> Any:
    """What a Predictor would have loaded from this folder or file, for a `loader=` to wrap.

    `module` is the torch module, or a function that makes it, for a file of weights alone.
    `method` is the one to call, such as "predict_proba". In a loader, `device` and `trust_code`
    default to its predictor's.
    """
    from ._files import find  # Imported late, as a loader of the user's own has no need of it.

    given = {"device": device, "trust_code": trust_code}
    overrides: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    options = replace(inherited.get(), module=module, method=method, **overrides)
    check_encodable(path)
    files = find(Path(path), weights_only=module is not None)
    if (name := _RUNTIMES.get(files.format)) is None:
        raise InvalidModel(
            f"there is no built-in runtime for {files.format}: give a loader= that opens it"
        )
    try:
        runtime = _runtime(name)
    except ModuleNotFoundError as missing:
        raise InvalidModel(
            f"a model in the {files.format} format needs {missing.name}: "
            f"pip install 'modelshelf[{name}]'"
        ) from None
    if options.after_import:
        options.after_import()
    try:
        return runtime.load(files, options)
    except (ModelShelfError, MemoryError):
        raise
    except Exception as error:
        raise InvalidModel(
            f"{files} does not load as {files.format}: it may be cut short or damaged, or need "
            f"other packages or versions than are installed ({type(error).__name__}: {error})"
        ) from error


@cache
def _runtime(name: str) -> ModuleType:
    with _importing:  # The libraries share packages, whose circular imports break between threads.
        return importlib.import_module(f"._{name}", __name__)
