"""A loaded adapter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...._protocols.signature import Call
from ..._base import RuntimeModel
from ..pretrained import Pretrained
from .networks import Template
from .shared_pass import Member, low_rank_layers, run_together


class Adapter(RuntimeModel):
    def __init__(
        self,
        inner: Any,
        network: Any,
        template: Template,
        own_tensors: set[str],
        base: Pretrained,
        has_one_pass: bool,
    ) -> None:
        """`inner` is the model of its task, around `network`."""
        self.model, self._signature = inner.model, inner._signature
        self._inner, self._template, self._lock = inner, template, base.lock
        self._backbone = network.base_model
        is_plain = has_one_pass and not _has_own_backbone(network, own_tensors)
        self._layers = low_rank_layers(self._backbone) if is_plain else None

    @property
    def _batch_group(self) -> object:
        return self if self._layers is None else self._template.network

    @property
    def _exposed(self) -> Any:
        return self._inner._exposed

    def _predict(self, input: Any, call: Call) -> Any:
        with self._lock:
            return self._inner._predict(input, call)

    def _batch_with(self, models: Sequence[RuntimeModel], items: list[Any], call: Call) -> Any:
        if self._layers is None or len(items) == 1:
            return self._batch(items, call)
        members = [
            Member(model._backbone, model._layers, partial(model._inner._predict, item, call))
            for model, item in zip(models, items, strict=True)
        ]
        with self._lock:
            return run_together(self._template.network.base_model, members)


def _has_own_backbone(network: Any, own_tensors: set[str]) -> bool:
    prefix = "" if network.base_model is network else f"{network.base_model_prefix}."
    return any(name.startswith(prefix) for name in own_tensors)
