"""MLflow's python_function models, which MLflow itself loads and holds to their signature."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow.utils.proto_json_utils import parse_tf_serving_input

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.arrays import dtype_named
from .._protocols.payloads import Table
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
        self._is_hinted = model.metadata._is_signature_from_type_hint()
        self._form = TableForm("frames").declared(settings)
        if settings.inputs and settings.inputs[0].shape is not None:
            tensors = {field.name or "input-0": _spec(field) for field in settings.inputs}
            signature = replace(signature, kind="tensors", inputs=tensors)
        elif self._form.has_names and not self._is_hinted:
            signature = replace(signature, kind="table", inputs=self._form.specs())
        self._signature = signature

    def _predict(self, input: Any, call: Call) -> Any:
        return self.model.predict(self._input(input), params=dict(call.parameters) or None)

    def _input(self, input: Any) -> Any:
        """JSON is read as MLflow's own server reads it."""
        if isinstance(input, Table):
            return table_for(self._form, input)
        if self._is_hinted or not isinstance(input, list | dict):
            return input
        schema = self.model.metadata.get_input_schema()
        try:
            return parse_tf_serving_input({"inputs": input}, schema)
        except mlflow.MlflowException as error:
            raise BadRequest(error.message) from None


def _spec(field: Any) -> Spec:
    return Spec(dtype_named(field.dtype), field.shape or (-1,))
