"""TensorFlow's SavedModel."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import tensorflow

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.signature import Call, Method, Spec
from ._options import Options
from ._tensors import SpecifiedModel, Tensors


def load(folder: Path, settings: ModelSettings, options: Options) -> "SavedModel":
    kind, _, index = options.device.partition(":")
    device = f"/GPU:{index or 0}" if kind == "cuda" else "/CPU:0"
    with tensorflow.device(device):
        model = tensorflow.saved_model.load(str(folder / settings.file))
    name = choose_signature(model.signatures, settings.method, "`method` in modelshelf.yaml")
    return SavedModel(model, name, device)


def choose_signature(signatures: Iterable[str], wanted: str | None, how: str) -> str:
    names = sorted(name for name in signatures if not name.startswith("__saved_model"))
    chosen = wanted or (names[0] if len(names) == 1 else "serving_default")
    if chosen in names:
        return chosen
    remedy = f"choose one of {', '.join(names)} with {how}" if names else "save it with signatures="
    raise InvalidModel(f"it has no signature {chosen!r}: {remedy}")


def spec_of(dtype: Any, shape: Any) -> Spec:
    shape, dtype = tensorflow.TensorShape(shape), tensorflow.as_dtype(dtype).as_numpy_dtype
    return Spec.of(numpy.dtype(dtype), None if shape.rank is None else shape.as_list(), True)


def _specs(tensors: Any) -> dict[str, Spec]:
    return {name: spec_of(tensors[name].dtype, tensors[name].shape) for name in sorted(tensors)}


class SavedModel(SpecifiedModel):
    """Its signatures are its methods."""

    def __init__(self, model: Any, usual: str, device: str) -> None:
        self.model, self._device = model, device
        self._functions = {None: model.signatures[usual], **model.signatures}
        self._inputs = {
            name: _specs(function.structured_input_signature[1])
            for name, function in self._functions.items()
        }
        self._specify(self._inputs[None], _specs(self._functions[None].structured_outputs))
        self._signature = replace(self._signature, methods=dict.fromkeys(self._inputs, Method()))

    def _inputs_of(self, call: Call) -> Mapping[str, Spec]:
        return self._inputs[call.method]

    def _run_named(self, tensors: Tensors, call: Call) -> dict[str, Any]:
        try:
            with tensorflow.device(self._device):
                constants = {name: tensorflow.constant(t) for name, t in tensors.items()}
                outputs = self._functions[call.method](**constants)
        except (TypeError, tensorflow.errors.InvalidArgumentError) as error:
            raise BadRequest(f"the model does not take that input: {error!s:.1000}") from None
        return {name: numpy.asarray(outputs[name].numpy()) for name in sorted(outputs)}
