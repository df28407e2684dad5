"""Opens a model's files with the built-in runtime that its settings lead to.

A runtime is a module with `load(path, settings, options)`, imported when it is first needed.
"""

import importlib
import zipfile
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from modelshelf_sidecar import formats
from modelshelf_sidecar.contract.errors import InvalidModel, ModelShelfError
from modelshelf_sidecar.model_settings.files import ModelFiles
from modelshelf_sidecar.model_settings.reading import read_own_settings, read_settings
from modelshelf_sidecar.model_settings.record import ModelSettings, NeedsSetup

from .._threads.locks import ForkSafeLock
from ._base import RuntimeModel
from ._options import Options
from ._own_code import load_with_own_code, run_own_loader


class _Runtime(NamedTuple):
    module: str
    extra: str
    libraries: str  # with spaces between them


_SKLEARN = _Runtime("_tables.sklearn", "sklearn", "joblib")
_TORCH = _Runtime("_torch.loading", "torch", "torch safetensors")
_RUNTIMES = {
    "sklearn": _SKLEARN,
    "pickle": _SKLEARN,
    "skops": _Runtime("_tables.skops", "sklearn", "skops"),
    "xgboost": _Runtime("_tables.xgboost", "xgboost", "xgboost"),
    "lightgbm": _Runtime("_tables.lightgbm", "lightgbm", "lightgbm"),
    "catboost": _Runtime("_tables.catboost", "catboost", "catboost"),
    "onnx": _Runtime("_onnx", "onnx", "onnxruntime"),
    "torch": _TORCH,
    "safetensors": _TORCH,
    "savedmodel": _Runtime("_tensorflow", "tensorflow", "tensorflow"),
    "transformers": _Runtime("_hugging_face.transformers", "transformers", "transformers torch"),
    "sentence-transformers": _Runtime(
        "_hugging_face.sentence_transformers", "sentence-transformers", "sentence_transformers"
    ),
    "peft": _Runtime("_hugging_face.adapters", "peft", "peft transformers torch"),
    "torchserve": _Runtime("_torchserve", "torchserve", "ts"),
    "mlflow": _Runtime("_mlflow", "mlflow", "mlflow"),
}
# A pickle shows only as it loads which of these it needs.
_EXTRAS = {name: name for name in ("sklearn", "xgboost", "lightgbm", "catboost", "torch")}
_importing = ForkSafeLock()


def open_model(path: Path, options: Options) -> RuntimeModel:
    if not path.exists():
        raise InvalidModel(f"there is nothing at {path}: check the path")
    files = ModelFiles.at(path, options.beside(path))
    settings = settings_of(files, options)
    check_loadable(files, settings, options)
    if settings.loader:
        return run_own_loader(path, settings, options)
    if settings.base and options.base is None:
        raise InvalidModel(
            f"it is an adapter without its base {settings.base!r}, which only a predictor with no "
            "loader= brings along: leave that out, or have your loader open both with PEFT"
        )
    settings = replace(settings, method=options.method or settings.method)
    if options.trust_code:  # Its files may then name any method, as code may.
        options = replace(options, method=settings.method)
    folder = path if path.is_dir() else path.parent
    _check_whole(folder / settings.file)
    runtime = _imported(_RUNTIMES[str(settings.format)].module)
    if options.after_import:
        options.after_import()
    try:
        model = load_with_own_code(runtime.load, folder, settings, options)
    except (ModelShelfError, MemoryError):
        raise
    except Exception as error:
        raise _explained(error, settings) from error
    return model


def settings_of(files: ModelFiles, options: Options) -> ModelSettings:
    if not options.is_in_own_loader and (own := read_own_settings(files)).loader:
        return own
    return replace(read_settings(files, wants_weights=options.module is not None), loader=None)


def check_loadable(files: ModelFiles, settings: ModelSettings, options: Options) -> None:
    """Raises what a load would, as far as that shows before the weights are opened."""
    if settings.loader:
        options.require_trust(f"its loader {settings.loader}")
        return
    if settings.custom_runtime and options.opened is None:  # A loader may well stand in for it.
        raise NeedsSetup(
            f"its model-settings.json names {settings.custom_runtime}, which only MLServer can "
            "run: name a function that does the same with `loader` in modelshelf.yaml"
        )
    if settings.format is None:
        raise NeedsSetup(
            f"its files ({', '.join(sorted(files.paths)[:5]) or 'none'}) are of no known format"
            f"{'' if options.module is None else ' for a torch module'}: "
            "give a loader= that opens them"
        )
    if (runtime := _RUNTIMES.get(settings.format)) is None:
        raise NeedsSetup(
            f"there is no built-in runtime for {settings.format}: give a loader= that opens it"
        )
    if missing := next((name for name in runtime.libraries.split() if not find_spec(name)), None):
        raise NeedsSetup(
            f"a model in the {settings.format} format needs {missing}: {_install(runtime.extra)}"
        )
    if settings.format == "transformers":
        _imported(runtime.module).task_of(settings)
    if settings.lacks_network and settings.format == "safetensors":
        raise NeedsSetup(f"{settings.file} {options.NEEDS_MODULE}")
    if settings.runs_code:
        options.require_trust(settings.runs_code)


def libraries_for(settings: ModelSettings) -> list[str]:
    """Those that a load is likely to import."""
    if not (runtime := _RUNTIMES.get(str(settings.format))):
        return []
    return [*runtime.libraries.split(), *(["sklearn"] if settings.format == "sklearn" else [])]


def _check_whole(file: Path) -> None:
    if not file.is_file():
        return
    with open(file, "rb") as opened:
        formats.check_not_pointer(file.name, start := opened.read(64))
    if start.startswith(b"PK\3\4") and not zipfile.is_zipfile(file):
        raise InvalidModel(f"{file.name} is cut short: upload it again")


_FOR_ANOTHER_MODULE = (
    "install it beside modelshelf or, if it is part of another version of the model's library, "
    "name an `environment` with that version in modelshelf.yaml"
)


def _explained(error: Exception, settings: ModelSettings) -> InvalidModel:
    what = settings.file or "it"
    if isinstance(error, ModuleNotFoundError) and (name := (error.name or "").partition(".")[0]):
        remedy = _install(_EXTRAS[name]) if name in _EXTRAS else _FOR_ANOTHER_MODULE
        return InvalidModel(f"{what} needs the module {error.name}: {remedy}")
    cause = str(error).partition("Stack trace:")[0].strip()  # XGBoost adds that.
    return InvalidModel(
        f"{what} does not load as {settings.format}: it may be cut short or damaged, or need "
        f"other packages or versions than are installed ({type(error).__name__}: {cause})"
    )


def _install(extra: str) -> str:
    return f"pip install 'modelshelf[{extra}]'"


@cache
def _imported(module: str) -> ModuleType:
    with _importing:  # The libraries share packages, whose circular imports break between threads.
        return importlib.import_module(f".{module}", __package__)
