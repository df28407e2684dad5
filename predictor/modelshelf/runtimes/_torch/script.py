"""TorchScript, with every kind of argument that Triton takes, under Triton's names too."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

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
_TENSORS = ("Tensor", "Optional[Tensor]")
_OF_TENSORS = re.compile(r"(List|Tuple)\[Tensor.*")


class _Argument(NamedTuple):
    kind: str  # as TorchScript writes it, such as List[Tensor]
    is_required: bool


class ScriptModel(TorchModel):
    def __init__(self, module: Any, settings: ModelSettings, options: Options) -> None:
        super().__init__(module, options)
        names = [name for name in module._c._method_names() if not name.startswith("_")]
        self._arguments = {name: _arguments_of(getattr(module, name)) for name in names}
        self._arguments[None] = self._arguments.get("forward", {})
        usual = self._arguments.get(settings.method, self._arguments[None])
        takes_dict = [argument.kind[:5] for argument in usual.values()] == ["Dict["]
        self._may_batch = all(
            kind in _TENSORS for kind, is_required in usual.values() if is_required
        )
        declared = [field for field in settings.inputs if field.shape is not None]
        self._declared = [field.name for field in declared]
        for position, field in enumerate(declared):
            if isinstance(dtype := getattr(torch, str(field.dtype), None), torch.dtype):
                for key in {field.name, self._name_of(field.name or position, usual)}:
                    self._types[key] = None, dtype
        inputs = {name: self._guessed(argument) for name, argument in usual.items()}
        self._signature = replace(
            self._signature,
            inputs=_specs(settings.inputs) or ({} if takes_dict else inputs),
            outputs=_specs(settings.outputs) or self._outputs_of(module, settings.method),
            methods={**self._signature.methods, **dict.fromkeys(self._arguments, Method())},
            takes_dict=takes_dict,
        )

    def _tensors(self, input: Any, call: Call) -> Tensors:
        """The values of the method's arguments, by their names."""
        if (arguments := self._arguments.get(call.method)) is None:
            return super()._tensors(input, call)
        given, kinds = by_name_or_position(input), [kind for kind, _ in arguments.values()]
        if len(kinds) == 1 and kinds[0] not in _TENSORS and not given.keys() <= {0, *arguments}:
            given = {0: given if kinds[0].startswith("Dict[") else self._in_order(given)}
        values = {}
        for key, value in given.items():
            if (name := self._name_of(key, arguments)) not in arguments:
                raise BadRequest(f"it has no input {key!r:.80}")
            values[name] = self._value(name, arguments[name].kind, value)
        return values

    def _position(self, key: Any) -> int | None:
        """Triton's rule: the number in the name, or else its place in the config."""
        position = key if isinstance(key, int) else position_in(key)
        return self._declared.index(key) if position is None and key in self._declared else position

    def _name_of(self, key: Any, arguments: Mapping[str, _Argument]) -> Any:
        position = None if key in arguments else self._position(key)
        return dict(enumerate(arguments)).get(position, key) if position is not None else key

    def _in_order(self, parts: Tensors) -> list[Any]:
        return [parts[key] for key in sorted(parts, key=lambda key: self._position(key) or 0)]

    def _value(self, name: str, kind: str, value: Any) -> Any:
        """A plain tensor stays an array, so that it can join a batch."""
        if kind.startswith("Optional["):
            return None if value is None else self._value(name, kind[9:-1], value)
        if kind == "Tensor":
            return self._array(name, value)
        if kind.startswith("Dict[") and isinstance(value, Mapping):
            inner = kind[5:-1].partition(", ")[2]
            return {k: self._tensor(k, self._value(k, inner, part)) for k, part in value.items()}
        if _OF_TENSORS.fullmatch(kind):
            parts = [self._tensor(name, self._array(name, part)) for part in value]
            return parts if kind.startswith("List") else tuple(parts)
        if (scalar := kind.removeprefix("List[").removesuffix("]")) not in _SCALARS:
            return value
        values = cast(name, value, Spec(numpy.dtype(_SCALARS[scalar]), None)).ravel().tolist()
        if scalar == kind and len(values) != 1:
            raise BadRequest(f"the input {name!r} is one {kind}, and was given {len(values)}")
        return values[0] if scalar == kind else values

    def _tensor(self, key: str | int, value: Any) -> Any:
        return super()._tensor(key, value) if hasattr(value, "shape") else value

    def _guessed(self, argument: _Argument) -> Spec:
        """TorchScript knows neither a tensor's type nor its shape."""
        usual = torch.int64 if self._takes_ids else self._float
        scalar = _SCALARS.get(re.sub(r"\w+\[|\]", "", argument.kind))
        dtype = numpy.dtype(scalar) if scalar else numpy_type(usual)
        return Spec(dtype, None, is_required=argument.is_required)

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


def _arguments_of(method: Any) -> dict[str, _Argument]:
    _, *arguments = method.schema.arguments
    return {a.name: _Argument(a.type.annotation_str, not a.has_default_value()) for a in arguments}


def _specs(fields: tuple[Field, ...]) -> dict[str, Spec]:
    named = (field for field in fields if field.name and field.shape is not None)
    return {str(f.name): Spec(dtype_named(f.dtype), f.shape, False, f.is_required) for f in named}
