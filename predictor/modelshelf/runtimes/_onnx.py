"""ONNX Runtime."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy
import onnxruntime

from modelshelf_sidecar.contract.errors import InvalidModel

from ._base import Spec
from ._files import ModelFiles
from ._options import Options
from ._tensors import SpecifiedModel, Tensors

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
# How protobuf writes the key "location" of a tensor's external data, and then its value's length.
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_LONGEST_LOCATION = 4200
_PIECE_BYTES = 100_000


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
    file = files.one()
    with nullcontext(file) if options.may_map(file) else _private_copy(file) as source:
        return OnnxModel(onnxruntime.InferenceSession(str(source), settings, providers))


@contextmanager
def _private_copy(file: Path) -> Iterator[Path]:
    """ONNX Runtime maps external data files. A mapping outlasts the deletion of its file."""
    if not (names := _external_data(file)):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="modelshelf-onnx-") as folder:
        for name in (file.name, *names):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.parent / name, Path(folder, name))
        yield Path(folder, file.name)


def _external_data(file: Path) -> set[str]:
    """The files beside the model that it names. ONNX Runtime refuses those that lie elsewhere."""
    homes = file.parent.resolve(), file.resolve().parent
    return {
        name
        for name in _locations(file)
        if not os.path.isabs(name) and ".." not in Path(name).parts
        if os.path.isfile(file.parent / name)
        if any(map((file.parent / name).resolve().is_relative_to, homes))
    }


def _locations(file: Path) -> Iterator[str]:
    """It reads in small pieces that overlap, so that the model is never in memory twice."""
    with open(file, "rb") as opened:
        piece = b""
        while more := opened.read(_PIECE_BYTES):
            piece = piece[-_LONGEST_LOCATION:] + more
            for entry in _LOCATION.finditer(piece):
                length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(entry[1]))
                if len(name := piece[entry.end() : entry.end() + length]) == length:
                    yield os.fsdecode(name)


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
