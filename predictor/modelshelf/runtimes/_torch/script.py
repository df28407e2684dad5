"""TorchScript, with every kind of argument that Triton takes, under Triton's names too."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.model_settings.record import Field, ModelSettings

from ..._protocols.arrays import cast, dtype_named
from ..._protocols.inputs import position_in
from ..._protocols.signature import Call, Method, Spec
from .._options import Options
from .._tensors import Tensors, by_name_or_position
from .model import TorchModel, numpy_type

_SCALARS = {"int": "int64", "float": "float64", "bool": "bool", "str": "object"}
_OF_TENSORS = re.compile(r"(List|Tuple)\[Tensor.*")


class ScriptModel(TorchModel):
    def __init__(self, module: Any, settings: ModelSettings, options: Options) -> None:
        super().__init__(module, options)
        names = [name for name in module._c._method_names() if not name.startswith("_")]
        self._arguments = {name: _arguments_of(getattr(module, name)) for name in names}
        self._arguments[None] = usual = self._arguments.get("forward", {})
        usual = self._arguments.get(settings.method, usual)
        kinds = [kind for kind, _ in usual.values()]
        takes_dict = len(kinds) == 1 and kinds[0].startswith("Dict[")
        self._may_batch = all(
            kind == "Tensor" for a in self._arguments.values() for kind, _ in a.values()
        )
        self._declared = [field.name for field in settings.inputs if field.name]
        for position, field in enumerate(settings.inputs):
            if isinstance(dtype := getattr(torch, str(field.dtype), None), torch.dtype):
                for key in {field.name, self._argument_for(field.name or position, usual)}:
                    self._types[key] = None, dtype
        inputs = {n: self._guessed(*argument) for n, argument in usual.items() if not takes_dict}
        self._signature = replace(
            self._signature,
            inputs=_specs(settings.inputs) or inputs,
            outputs=_specs(settings.outputs) or self._outputs_of(module, settings.method),
            methods={**self._signature.methods, **dict.fromkeys(self._arguments, Method())},
            takes_dict=takes_dict,
        )

    def _predict(self, input: Any, call: Call) -> Any:
        return self._run(by_name_or_position(input), call)

    def _run(self, tensors: Tensors, call: Call) -> Any:
        if (arguments := self._arguments.get(call.method)) is None:
            return super()._run(self._tensors(tensors, call), call)
        kinds = [kind for kind, _ in arguments.values()]
        if len(kinds) == 1 and kinds[0] != "Tensor" and not tensors.keys() <= {0, *arguments}:
            # The tensors of the request are the parts of its one argument.
            tensors = {0: tensors if kinds[0].startswith("Dict[") else list(tensors.values())}
        values = {}
        for key, value in tensors.items():
            if (name := self._argument_for(key, arguments)) not in arguments:
                raise BadRequest(f"it has no input {key!r:.80}")
            values[name] = self._argument(name, arguments[name][0], value)
        return self._with_no_grad(values, call)

    def _argument_for(self, key: Any, arguments: Mapping[str, Any]) -> Any:
        """Triton's rule: by name, by the number in the name, or else by the config's order."""
        position = key if isinstance(key, int) else position_in(key)
        if position is None and key in self._declared:
            position = self._declared.index(key)
        is_placed = key not in arguments and position is not None and position < len(arguments)
        return list(arguments)[position] if is_placed and position is not None else key

    def _argument(self, name: str, kind: str, value: Any) -> Any:
        if kind.startswith("Optional["):
            return None if value is None else self._argument(name, kind[9:-1], value)
        if kind == "Tensor":
            return self._tensor(name, self._array(name, value))
        if kind.startswith("Dict[") and isinstance(value, Mapping):
            inner = kind[5:-1].partition(", ")[2]
            return {key: self._argument(key, inner, part) for key, part in value.items()}
        if _OF_TENSORS.fullmatch(kind):
            parts = [self._argument(name, "Tensor", part) for part in value]
            return parts if kind.startswith("List") else tuple(parts)
        if (scalar := kind.removeprefix("List[").removesuffix("]")) not in _SCALARS:
            return value
        values = cast(name, value, Spec(numpy.dtype(_SCALARS[scalar]), None)).ravel().tolist()
        if scalar == kind and len(values) != 1:
            raise BadRequest(f"the input {name!r} is one {kind}, and was given {len(values)}")
        return values[0] if scalar == kind else values

    def _guessed(self, kind: str, is_required: bool) -> Spec:
        """TorchScript knows neither a tensor's type nor its shape."""
        usual = torch.int64 if self._takes_ids else self._float
        scalar = _SCALARS.get(re.sub(r"\w+\[|\]", "", kind))
        dtype = numpy.dtype(scalar) if scalar else numpy_type(usual)
        return Spec(dtype, None, is_required=is_required)

    def _outputs_of(self, module: Any, method: str | None) -> dict[str, Spec]:
        if (function := getattr(module, method or "forward", None)) is None:
            return {}
        returned = function.schema.returns[0].type
        parts = returned.elements() if returned.kind() == "TupleType" else [returned]
        if returned.kind() == "DictType":
            return {}
        return {
            f"output-{index}": Spec(numpy_type(None if "str" in str(part) else self._float), None)
            for index, part in enumerate(parts)
        }


def _arguments_of(method: Any) -> dict[str, tuple[str, bool]]:
    """The type of each, and whether it is required."""
    _, *arguments = method.schema.arguments
    return {a.name: (a.type.annotation_str, not a.has_default_value()) for a in arguments}


def _specs(fields: tuple[Field, ...]) -> dict[str, Spec]:
    named = (field for field in fields if field.name and field.shape is not None)
    return {str(f.name): Spec(dtype_named(f.dtype), f.shape, False, f.is_required) for f in named}
