"""ONNX Runtime."""

from typing import Any

import numpy
import onnxruntime

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from ._files import ModelFiles
from ._options import Options
from ._tensors import TensorModel, Tensors, by_name_or_position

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


class OnnxModel(TensorModel):
    """Gives its one output, or a dict of them by name."""

    def __init__(self, session: Any) -> None:
        self.model = session
        self._inputs = {spec.name: spec for spec in session.get_inputs()}
        self._outputs = [spec.name for spec in session.get_outputs()]

    def _tensors(self, input: Any) -> Tensors:
        given, names = by_name_or_position(input), list(self._inputs)
        if given.keys() == set(range(len(names))):
            given = dict(zip(names, given.values(), strict=True))
        if given.keys() != self._inputs.keys():
            raise BadRequest(f"the model takes a dict of {names}, and was given {list(given)}")
        return {name: self._array(name, given[name]) for name in names}

    def _array(self, name: str, value: Any) -> Any:
        element = self._inputs[name].type.removeprefix("tensor(").removesuffix(")")
        array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        wanted = numpy.dtype(_NUMPY_NAMES.get(element, element))
        if array.dtype.kind in "biuf" or wanted.kind == "O":
            cast = array.astype(wanted, copy=False)
            if cast is array or wanted.kind in "fO" or numpy.array_equal(cast, array):
                return cast
        raise BadRequest(f"the input {name!r} takes {wanted}, which cannot hold {value!r:.80}")

    def _run(self, tensors: Tensors) -> Any:
        outputs = self.model.run(None, tensors)
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))

    def _rank(self, key: str | int) -> int | None:
        return len(self._inputs[key].shape) or None
