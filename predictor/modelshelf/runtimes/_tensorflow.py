"""TensorFlow's SavedModel."""

from collections.abc import Iterable
from typing import Any

import numpy
import tensorflow

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from ._base import Spec
from ._files import ModelFiles
from ._options import Options
from ._tensors import SpecifiedModel, Tensors


def load(files: ModelFiles, options: Options) -> "SavedModel":
    kind, _, index = options.device.partition(":")
    device = f"/GPU:{index or 0}" if kind == "cuda" else "/CPU:0"
    with tensorflow.device(device):
        model = tensorflow.saved_model.load(str(files.path))
    name = choose_signature(model.signatures, options.method, "runtimes.load(path, method=...)")
    return SavedModel(model, model.signatures[name], device)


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
    def __init__(self, model: Any, signature: Any, device: str) -> None:
        self.model, self._signature, self._device = model, signature, device
        self._inputs = _specs(signature.structured_input_signature[1])
        self._outputs = _specs(signature.structured_outputs)

    def _run_named(self, tensors: Tensors) -> dict[str, Any]:
        try:
            with tensorflow.device(self._device):
                outputs = self._signature(**{n: tensorflow.constant(t) for n, t in tensors.items()})
        except (TypeError, tensorflow.errors.InvalidArgumentError) as error:
            raise BadRequest(f"the model does not take that input: {error!s:.1000}") from None
        return {name: numpy.asarray(outputs[name].numpy()) for name in sorted(outputs)}
