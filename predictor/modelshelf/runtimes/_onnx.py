"""ONNX Runtime."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnxruntime

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.arrays import cast, dtype_named
from .._protocols.signature import Call, Spec
from ._options import Options
from ._tensors import SpecifiedModel, Tensors

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
# How protobuf writes the key "location" of a tensor's external data, and then its value's length.
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_NOT_IN_NUMPY = re.compile(r"bfloat16|float[48]|int[24]\b|sparse")
_LONGEST_LOCATION = 4200
_PIECE_BYTES = 100_000


def load(folder: Path, settings: ModelSettings, options: Options) -> "OnnxModel":
    session = onnxruntime.SessionOptions()
    # A session's own pool would cost a thread for each core and model, and not survive a fork.
    session.intra_op_num_threads = 1
    session.enable_cpu_mem_arena = False  # An arena keeps its largest call's memory, uncounted.
    providers: list[Any] = ["CPUExecutionProvider"]
    if options.device.startswith("cuda"):
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise InvalidModel("this onnxruntime has no CUDA: install onnxruntime-gpu in its place")
        index = options.device.partition(":")[2] or "0"
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index}))
    file = folder / settings.file
    if file.suffix == ".ort":
        session.add_session_config_entry("session.load_model_format", "ORT")
    with nullcontext(file) if options.may_map(file) else _private_copy(file) as source:
        return OnnxModel(onnxruntime.InferenceSession(str(source), session, providers))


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
        inputs, outputs = session.get_inputs(), session.get_outputs()
        with_defaults = session.get_overridable_initializers()
        self._types = {v.name: _inside(v.type, "optional") for v in (*inputs, *with_defaults)}
        self._specify(
            {v.name: _spec(v) for v in inputs}
            | {v.name: _spec(v)._replace(is_required=False) for v in with_defaults},
            {v.name: _spec(v) for v in outputs},
        )
        self._may_batch = all(kind.startswith("tensor") for kind in self._types.values())
        self._lacks = next((v for v in (*inputs, *outputs) if _NOT_IN_NUMPY.search(v.type)), None)
        if [kind[:4] for kind in self._types.values()] == ["map("]:
            self._signature = replace(self._signature, takes_dict=True)

    def _tensors(self, input: Any, call: Call) -> Tensors:
        if self._lacks:
            raise InvalidModel(
                f"its {self._lacks.name!r} is a {self._lacks.type}, which NumPy lacks: "
                "export it with float32 inputs and outputs"
            )
        is_the_map = self._signature.takes_dict and not (
            isinstance(input, Mapping) and input.keys() == self._types.keys()
        )
        return super()._tensors({next(iter(self._types)): input} if is_the_map else input, call)

    def _value(self, name: str, value: Any, spec: Spec) -> Any:
        if value is None and not spec.is_required:
            return None
        if (kind := self._types[name]).startswith("map("):
            return _map(name, kind, value)
        if kind.startswith("seq(map("):
            return [_map(name, _inside(kind, "seq"), item) for item in value]
        if kind.startswith("seq("):
            return [cast(name, item, spec) for item in value]
        return cast(name, value, spec)

    def _run_named(self, tensors: Tensors, call: Call) -> dict[str, Any]:
        given = {name: value for name, value in tensors.items() if value is not None}
        return dict(zip(self._signature.outputs, self.model.run(None, given), strict=True))


def _spec(value: Any) -> Spec:
    """A sequence of tensors has their type, and one more dimension. A map counts as JSON text."""
    kind = _inside(value.type, "optional")
    element = _inside(_inside(kind, "seq"), "tensor")
    spec = Spec.of(dtype_named(_NUMPY_NAMES.get(element, element)), value.shape)
    shape = spec.shape if kind.startswith("tensor") else None
    return spec._replace(shape=shape, is_required=kind == value.type)


def _inside(type_name: str, container: str) -> str:
    """`float` for `tensor(float)`."""
    is_such = type_name.startswith(f"{container}(")
    return type_name[len(container) + 1 : -1] if is_such else type_name


def _map(name: str, kind: str, value: Any) -> dict[Any, Any]:
    """JSON has only texts as keys, and rows become columns of one value each."""
    if not isinstance(value, Mapping):
        raise BadRequest(f"the input {name!r} is a {kind}, so send an object")
    keys, _, values = _inside(kind, "map").partition(",")
    element = _inside(values, "tensor")
    spec = Spec(dtype_named(_NUMPY_NAMES.get(element, element)), None)
    arrays = {key: cast(name, item, spec).ravel() for key, item in value.items()}
    if any(len(array) != 1 for array in arrays.values()):
        raise BadRequest(f"the input {name!r} is one {kind}, so send one row at a time")
    return {(int if keys == "int64" else str)(key): a.item() for key, a in arrays.items()}
