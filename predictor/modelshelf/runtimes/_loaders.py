"""Runs a user's loader, and gives what it returns a signature."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.signature import Call, Method, Signature
from ._base import PREDICTION_METHODS, RuntimeModel
from ._hugging_face.load_lock import guard_from_pretrained
from ._options import Options, inherited

_TABLE_LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.", "catboost.")
_KEYS_FOR_CALLS = ("method", "parameters", "example", "max_batch_size", "max_batch_delay")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def run_loader(
    loader: Callable[[Path], Any], path: Path, settings: ModelSettings, options: Options
) -> RuntimeModel:
    """`settings` are those of modelshelf.yaml."""
    guard_from_pretrained()
    opened: dict[RuntimeModel, Path] = {}
    token = inherited.set(replace(options, opened=opened))
    try:
        loaded = loader(path)
    finally:
        inherited.reset(token)
    if path.resolve() in opened.values():  # The model that it opened has taken these.
        settings = replace(settings, method=None, parameters={})
    model = next((model for model in opened if model._exposed is loaded), None)
    if model is None and isinstance(loaded, RuntimeModel):
        return loaded  # Other models may share it.
    if model is None:
        model = _adapted(loaded, settings.method if options.trust_code else None)
    given = {key: getattr(settings, key) for key in _KEYS_FOR_CALLS}
    model._configure(
        replace(model._settings, **{k: v for k, v in given.items() if v not in (None, {})})
    )
    return model


def _adapted(loaded: Any, method: str | None) -> RuntimeModel:
    """`method` is one to offer besides the prediction methods."""
    # If transformers has not been imported, nothing can be one of its pipelines.
    if isinstance(loaded, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ())):
        from ._hugging_face.pipeline import PipelineModel

        return PipelineModel(loaded, takes_lists=True)
    if not callable(loaded) and any(
        kind.__module__.startswith(_TABLE_LIBRARIES) for kind in type(loaded).__mro__
    ):
        from ._tables.estimators import LoadersTable

        return LoadersTable(loaded, method)
    return Function(loaded, method)


class Function(RuntimeModel):
    """Any other object. With batching, it is called with a list of items."""

    def __init__(self, loaded: Any, method: str | None) -> None:
        self.model = loaded
        names = (n for n in (*PREDICTION_METHODS, method) if n and hasattr(type(loaded), n))
        functions = {None: loaded} | {name: getattr(loaded, name, None) for name in names}
        methods = {name: Method(_parameters_of(f)) for name, f in functions.items()}
        self._signature = Signature(methods=methods)

    @property
    def _exposed(self) -> Any:
        return self.model

    @property
    def _usual_call(self) -> Any:
        """The function itself where it can be, since one more call is a quarter of a hit."""
        return self.model if self._signature.usual == Call() and callable(self.model) else self

    def _predict(self, input: Any, call: Call) -> Any:
        function = self.model if call.method is None else getattr(self.model, call.method)
        if not callable(function):
            raise BadRequest(
                f"it was loaded as a {type(function).__name__}, which cannot be called: "
                "have loader= return a function, or reach the object through use()"
            )
        return function(input, **call.parameters) if call.parameters else function(input)

    def _batch(self, items: list[Any], call: Call) -> Any:
        return self._predict(items, call)


def _parameters_of(function: Any) -> frozenset[str] | None:
    """Its arguments after the input. None if it takes any."""
    with suppress(Exception):  # Any object may come, and one that hides its arguments takes none.
        first, *others = inspect.signature(function).parameters.values()
        # A wrapper's *args and **kwargs, such as a torch module's, say nothing of what it takes.
        if first.kind is not first.VAR_POSITIONAL and any(p.kind is p.VAR_KEYWORD for p in others):
            return None
        bound = function.keywords if isinstance(function, partial) else ()
        return frozenset(p.name for p in others if _is_for_callers(p) and p.name not in bound)
    return frozenset()


def _is_for_callers(argument: inspect.Parameter) -> bool:
    """Whether a request may set it. One like `model=model` in a lambda only binds an object."""
    usual = argument.default
    is_plain = isinstance(usual, str | int | float | list | tuple | dict | None)
    return argument.kind in _BY_NAME and (is_plain or usual is argument.empty)
