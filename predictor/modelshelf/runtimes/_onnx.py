"""ONNX Runtime."""

from typing import Any

import numpy
import onnxruntime

from modelshelf_sidecar.contract.errors import InvalidModel

from ._base import Spec
from ._files import ModelFiles
from ._options import Options
from ._tensors import SpecifiedModel, Tensors

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def load(files: ModelFiles, options: Options) -> "OnnxModel":
    if options.method:
        raise InvalidModel("an ONNX model has no methods to choose from: leave method= out")
    settings = onnxruntime.SessionOptions()
    # A session's own pool would cost a thread for each core and model, and not survive a fork.
    settings.intra_op_num_threads = 1
    settings.enable_cpu_mem_arena = False  # An arena keeps its largest call's memory, uncounted.
    providers: list[Any] = ["CPUExecutionProvider"]
    if options.device.startswith("cuda"):
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise InvalidModel("this onnxruntime has no CUDA: install onnxruntime-gpu in its place")
        index = options.device.partition(":")[2] or "0"
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index}))
    return OnnxModel(onnxruntime.InferenceSession(str(files.one()), settings, providers))


class OnnxModel(SpecifiedModel):
    def __init__(self, session: Any) -> None:
        self.model = session
        self._inputs, self._outputs = _specs(session.get_inputs()), _specs(session.get_outputs())

    def _run_named(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self._outputs, self.model.run(None, tensors), strict=True))


def _specs(tensors: list[Any]) -> dict[str, Spec]:
    return {tensor.name: Spec.of(_dtype(tensor.type), tensor.shape) for tensor in tensors}


def _dtype(type_name: str) -> Any:
    element = type_name.removeprefix("tensor(").removesuffix(")")
    try:
        return numpy.dtype(_NUMPY_NAMES.get(element, element))
    except TypeError:  # A sequence or a map, which only the session's own `run` takes.
        return numpy.dtype(object)
