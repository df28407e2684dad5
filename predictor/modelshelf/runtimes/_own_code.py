"""Loads and calls a model with the Python files that it brings, in a namespace of its own."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.signature import Call
from ._base import RuntimeModel
from ._loaders import Function, run_loader
from ._namespace import Namespace
from ._options import Options

Load = Callable[[Path, ModelSettings, Options], RuntimeModel]


def load_with_own_code(
    load: Load, folder: Path, settings: ModelSettings, options: Options
) -> RuntimeModel:
    def configured(_: object = None) -> RuntimeModel:
        model = load(folder, settings, options)
        model._configure(settings)
        return model

    # Without trust, its code stays out of reach, and a format that needs none still loads.
    if not (settings.code_folders and options.trust_code):
        return configured()
    return _InNamespace([folder / code for code in settings.code_folders], configured)


def run_own_loader(path: Path, settings: ModelSettings, options: Options) -> RuntimeModel:
    """The loader's module may also lie beside the versions."""
    module, _, function = str(settings.loader).partition(":")

    def load(namespace: Namespace) -> RuntimeModel:
        if not namespace.has(module):
            raise InvalidModel(
                f"its modelshelf.yaml names the loader {settings.loader}, and it has no "
                f"{module.replace('.', '/')}.py: upload that, or correct the name"
            )
        imported = namespace.module(module)
        try:
            loader: Any = reduce(getattr, function.split("."), imported)
        except AttributeError:
            raise InvalidModel(f"its {module}.py has no function {function}: add that") from None
        model = run_loader(loader, path, settings, replace(options, is_in_own_loader=True))
        if isinstance(model, Function):
            # Its author cannot know whether a predictor batches, so only its own settings count.
            model._may_batch = (settings.max_batch_size, settings.max_batch_delay) != (None, None)
            takes_none = not any(m.parameters for m in model._signature.methods.values())
            model._signature = replace(model._signature, allows_tags=takes_none)
        return model

    return _InNamespace([path, *filter(None, [options.beside(path)])], load)


class _InNamespace(RuntimeModel):
    def __init__(self, folders: list[Path], load: Callable[[Namespace], RuntimeModel]) -> None:
        self._namespace = Namespace(folders)
        close = weakref.finalize(self, self._namespace.close)
        close.atexit = False
        try:
            with self._namespace.running():
                self._inner = inner = load(self._namespace)
        except BaseException:
            close()
            raise
        self.model, self._signature, self._settings = inner.model, inner._signature, inner._settings
        self._own_batching, self._may_batch = inner._own_batching, inner._may_batch

    def _predict(self, input: Any, call: Call) -> Any:
        with self._namespace.running():
            return self._inner._predict(input, call)

    def _batch(self, items: list[Any], call: Call) -> Any:
        with self._namespace.running():
            return self._inner._batch(items, call)
