"""Calls a torch module with lists, arrays or tensors."""

import threading
from types import MethodType
from typing import Any

import numpy
import torch

from modelshelf_sidecar.contract.errors import BadRequest

from ..._protocols.arrays import as_array, cast, dtype_named
from ..._protocols.signature import Call, Method, Signature, Spec
from ..._threads.fork import after_fork
from .._base import PREDICTION_METHODS
from .._options import Options
from .._tensors import TensorModel, Tensors, by_name_or_position

_this_thread = threading.local()


def _use_one_thread(_: object) -> None:
    """OpenMP would wait for ever on the pool that this thread had in the parent."""
    if getattr(_this_thread, "has_run", False):
        torch.set_num_threads(1)


after_fork(_this_thread, _use_one_thread)


def numpy_type(dtype: Any) -> Any:
    """float32 stands for the floats that NumPy lacks."""
    own = dtype_named(str(dtype).removeprefix("torch."))
    return numpy.dtype("float32") if dtype is not None and own.kind == "O" else own


class TorchModel(TensorModel):
    def __init__(self, module: Any, options: Options) -> None:
        self.model, self._device = module, options.device
        self._types: dict[Any, tuple[int | None, Any]] = {}  # each input's rank and type, if known
        methods = [n for n in PREDICTION_METHODS if type(getattr(module, n, None)) is MethodType]
        if options.method and callable(getattr(module, options.method, None)):
            methods.append(options.method)
        self._signature = Signature("tensors", methods=dict.fromkeys([None, *methods], Method()))
        floats = (p.dtype for p in module.parameters() if p.is_floating_point())
        self._float = next(floats, torch.float32)
        kinds = (getattr(part, "original_name", type(part).__name__) for part in module.modules())
        self._takes_ids = any("Embedding" in kind for kind in kinds)

    def _tensors(self, input: Any, call: Call) -> Tensors:
        return {key: self._array(key, value) for key, value in by_name_or_position(input).items()}

    def _array(self, key: str | int, value: Any) -> Any:
        """Arrays stay arrays until they are stacked: each torch call costs a turn at the GIL."""
        if isinstance(value, numpy.ndarray | torch.Tensor):
            return value
        array = as_array(value)
        if array.dtype.kind == "O":  # A null is a missing value.
            array = cast(str(key), value, Spec(numpy.dtype(float), None))
        whole_numbers_meant = key in self._types or self._takes_ids or array.dtype.kind != "i"
        return array if whole_numbers_meant else array.astype(float)  # JSON writes 1.0 as 1.

    def _tensor(self, key: str | int, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._device)
        if value.dtype.kind not in "biufc":
            raise BadRequest(f"the model takes numbers, and was given {value!r:.80}")
        dtype = self._types[key][1] if key in self._types else None
        if value.dtype.kind == "f" and not (dtype and dtype.is_floating_point):
            dtype = self._float  # Never floats to whole numbers, which would hide a mistake.
        elif dtype and not (dtype.is_floating_point or dtype.is_complex):
            value = cast(str(key), value, Spec(numpy_type(dtype), None))  # torch would wrap around.
        # A copy, as the model may write to its input and torch takes no negative strides.
        return torch.from_numpy(value.copy()).to(self._device, dtype)

    def _run(self, tensors: Tensors, call: Call) -> Any:
        return self._with_no_grad({key: self._tensor(key, t) for key, t in tensors.items()}, call)

    def _with_no_grad(self, inputs: Tensors, call: Call) -> Any:
        _this_thread.has_run = True
        with torch.no_grad():
            return self._invoke(inputs, call)

    def _invoke(self, inputs: Tensors, call: Call) -> Any:
        method = getattr(self.model, call.method) if call.method else self.model
        return method(*inputs.values()) if 0 in inputs else method(**inputs)

    def _stack(self, tensors: list[Any]) -> Any:
        return (torch.stack if isinstance(tensors[0], torch.Tensor) else numpy.stack)(tensors)

    def _unstack(self, tensor: Any) -> list[Any]:
        is_torch = isinstance(tensor, torch.Tensor)
        return list(torch.unbind_copy(tensor)) if is_torch else super()._unstack(tensor)

    def _rank(self, key: str | int, call: Call) -> int | None:
        return self._types[key][0] if key in self._types else None
