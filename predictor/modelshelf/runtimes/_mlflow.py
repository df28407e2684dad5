"""MLflow's python_function models, which MLflow itself loads and holds to their signature."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy

from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.arrays import cast, dtype_named
from .._protocols.signature import Call, Method, Signature, Spec
from .._threads.locks import ForkSafeLock
from ._base import RuntimeModel
from ._options import Options
from ._tables.conversion import table_for
from ._tables.form import TableForm

_loading = ForkSafeLock()  # MLflow passes a model that is a script through a global.


def load(folder: Path, settings: ModelSettings, options: Options) -> "PythonModel":
    with _loading:
        return PythonModel(mlflow.pyfunc.load_model(str(folder / settings.file)), settings)


class PythonModel(RuntimeModel):
    _may_batch = False  # Nothing says that its answer has a row for each row.

    def __init__(self, model: Any, settings: ModelSettings) -> None:
        self.model = model
        declared = model.metadata.get_params_schema()
        method = Method(frozenset(p.name for p in declared.params) if declared else frozenset())
        signature = Signature(
            outputs={f.name: _spec(f) for f in settings.outputs if f.name},
            methods={None: method, "predict": method},
            allows_tags=not declared,
        )
        is_hinted = getattr(model.metadata.signature, "_is_signature_from_type_hint", False)
        is_hinted = is_hinted or model.metadata._is_signature_from_type_hint()
        self._form, self._tensors = None, {}
        if settings.inputs and settings.inputs[0].shape is not None:
            self._tensors = {f.name or "input-0": _spec(f) for f in settings.inputs}
            signature = replace(signature, kind="tensors", inputs=self._tensors)
            self._is_named = settings.inputs[0].name is not None
        elif settings.inputs and not is_hinted:
            self._form = TableForm("frames").declared(settings)
            signature = replace(signature, kind="table", inputs=self._form.specs())
        self._signature, self._is_hinted = signature, is_hinted

    def _predict(self, input: Any, call: Call) -> Any:
        return self.model.predict(self._input(input), params=dict(call.parameters) or None)

    def _input(self, input: Any) -> Any:
        if self._form:
            return table_for(self._form, input)
        if self._tensors:
            given = input if isinstance(input, dict) else {next(iter(self._tensors)): input}
            arrays = {
                name: cast(name, value, self._tensors[name]) if name in self._tensors else value
                for name, value in given.items()
            }
            return arrays if self._is_named else next(iter(arrays.values()))
        if isinstance(input, list) and not self._is_hinted:  # as MLflow's own server does
            with suppress(ValueError):
                return array if (array := numpy.asarray(input)).dtype.kind in "biuf" else input
        return input


def _spec(field: Any) -> Spec:
    return Spec(dtype_named(field.dtype), field.shape or (-1,))
