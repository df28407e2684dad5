"""A program of torch.export, which knows all its inputs and outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from modelshelf_sidecar.contract.errors import BadRequest

from ..._protocols.signature import Call, Spec
from .._options import Options
from .._tensors import Tensors
from .model import TorchModel, numpy_type


class ExportedModel(TorchModel):
    def __init__(self, program: Any, module: Any, options: Options) -> None:
        super().__init__(module, options)
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        wanted = [
            s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT
        ]
        self._names, self._nesting = [arg.name for arg in wanted], program.call_spec.in_spec
        # What was no tensor at the export is fixed, so a caller need not send it.
        self._fixed = {arg.name: arg.value for arg in wanted if hasattr(arg, "value")}
        inputs = {}
        for position, name in enumerate(self._names):
            if torch.is_tensor(example := values[name]):
                self._types[name] = self._types[position] = example.ndim, example.dtype
                inputs[name] = _spec(example)
        flat = [values.get(name) for name in program.graph_signature.user_outputs]
        outputs = program.call_spec.out_spec.unflatten(flat)
        if not isinstance(outputs, dict):
            parts = outputs if isinstance(outputs, tuple) else [outputs]
            outputs = {f"output-{index}": part for index, part in enumerate(parts)}
        specs = {str(name): _spec(example) for name, example in outputs.items()}
        self._signature = replace(self._signature, inputs=inputs, outputs=specs)

    def _invoke(self, inputs: Tensors, call: Call) -> Any:
        given = {self._name_of(key): value for key, value in inputs.items()}
        needed = [name for name in self._names if name not in self._fixed]
        if not set(needed) <= given.keys() <= set(self._names):
            raise BadRequest(f"it was given {list(given)}")
        scalars = {n: v.item() for n, v in given.items() if n not in self._signature.inputs}
        flat = [(self._fixed | given | scalars)[name] for name in self._names]
        arguments, keywords = self._nesting.unflatten(flat)
        return self.model(*arguments, **keywords)

    def _name_of(self, key: str | int) -> str | int:
        return self._names[key] if isinstance(key, int) and key < len(self._names) else key


def _spec(example: Any) -> Spec:
    if isinstance(example, list) and example and all(map(torch.is_tensor, example)):
        return Spec.of(numpy_type(example[0].dtype), (len(example), *example[0].shape))
    if not torch.is_tensor(example):
        return Spec(numpy_type(None), None)
    return Spec.of(numpy_type(example.dtype), example.shape)
