"""Calls a torch module with lists, arrays or tensors."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from modelshelf_sidecar.contract.errors import BadRequest

from .._threads.fork import after_fork
from ._base import Spec
from ._options import Options
from ._tensors import TensorModel, Tensors, by_name_or_position

_this_thread = threading.local()


def _use_one_thread(_: object) -> None:
    """OpenMP would wait for ever on the pool that this thread had in the parent."""
    if getattr(_this_thread, "has_run", False):
        torch.set_num_threads(1)


after_fork(_this_thread, _use_one_thread)


class TorchModel(TensorModel):
    def __init__(
        self, module: Any, options: Options, examples: Mapping[str, Any] | None = None
    ) -> None:
        """`examples` are the inputs that it was exported with."""
        self.model, self._device = module, options.device
        self._specs: dict[str | int, tuple[int, Any]] = {}  # the rank and the type
        inputs: dict[str, Spec] = {}
        for position, (name, example) in enumerate((examples or {}).items()):
            if torch.is_tensor(example):
                self._specs[name] = self._specs[position] = example.ndim, example.dtype
                kind = str(example.dtype).removeprefix("torch.")
                dtype = numpy.dtype(kind if kind in numpy.sctypeDict else "float32")
                inputs[name] = Spec.of(dtype, example.shape)
        self._inputs = inputs
        self._method = options.method_of(module, "") if options.method else module
        floats = (p.dtype for p in module.parameters() if p.is_floating_point())
        self._float = next(floats, torch.float32)
        kinds = (getattr(part, "original_name", type(part).__name__) for part in module.modules())
        self._takes_ids = any("Embedding" in kind for kind in kinds)

    def _tensors(self, input: Any) -> Tensors:
        return {key: self._array(key, value) for key, value in by_name_or_position(input).items()}

    def _array(self, key: str | int, value: Any) -> Any:
        """Arrays stay arrays until they are stacked: each torch call costs a turn at the GIL."""
        if isinstance(value, numpy.ndarray | torch.Tensor):
            return value
        array = numpy.asarray(value)
        whole_numbers_meant = key in self._specs or self._takes_ids or array.dtype.kind != "i"
        return array if whole_numbers_meant else array.astype(float)  # JSON writes 1.0 as 1.

    def _tensor(self, key: str | int, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._device)
        if value.dtype.kind not in "biufc":
            raise BadRequest(f"the model takes numbers, and was given {value!r:.80}")
        dtype = self._specs[key][1] if key in self._specs else None
        if value.dtype.kind == "f" and not (dtype and dtype.is_floating_point):
            dtype = self._float  # Never floats to whole numbers, which would hide a mistake.
        # A copy, as the model may write to its input and torch takes no negative strides.
        return torch.from_numpy(value.copy()).to(self._device, dtype)

    def _run(self, tensors: Tensors) -> Any:
        inputs: Tensors = {key: self._tensor(key, value) for key, value in tensors.items()}
        _this_thread.has_run = True
        with torch.no_grad():
            return self._method(*inputs.values()) if 0 in inputs else self._method(**inputs)

    def _stack(self, tensors: list[Any]) -> Any:
        return (torch.stack if isinstance(tensors[0], torch.Tensor) else numpy.stack)(tensors)

    def _unstack(self, tensor: Any) -> list[Any]:
        is_torch = isinstance(tensor, torch.Tensor)
        return list(torch.unbind_copy(tensor)) if is_torch else super()._unstack(tensor)

    def _rank(self, key: str | int) -> int | None:
        return self._specs[key][0] if key in self._specs else None
