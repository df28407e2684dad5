"""Calls a transformers pipeline."""

import inspect
from typing import Any

import numpy

from ..._protocols.signature import Call, Kind, Method, Signature, Spec
from ..._threads.locks import ForkSafeLock
from .._base import RuntimeModel
from . import parameters
from .padding import can_pad

TEXTS, FLOATS = Spec(numpy.dtype(object), (-1,)), Spec(numpy.dtype(float), (-1,))

_OTHER_NAMES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
_TEXT_TASKS = (
    "text-classification",
    "token-classification",
    "text-generation",
    "fill-mask",
    "feature-extraction",
    "zero-shot-classification",
)
_OUTPUTS = {
    "text-classification": {"label": TEXTS, "score": FLOATS},
    "automatic-speech-recognition": {"text": TEXTS},
    "feature-extraction": {"output-0": Spec(FLOATS.dtype, (-1, 1, -1, -1))},
    "zero-shot-classification": {
        "sequence": TEXTS,
        "labels": TEXTS._replace(shape=(-1, -1)),
        "scores": FLOATS._replace(shape=(-1, -1)),
    },
}


class PipelineModel(RuntimeModel):
    def __init__(self, pipeline: Any, takes_lists: bool = False) -> None:
        """`takes_lists` is for a loader's pipeline, which gets a batch as any loader's function."""
        self.model, self._takes_lists = pipeline, takes_lists
        self._task = _OTHER_NAMES.get(pipeline.task, pipeline.task)
        # A tokenizer keeps the truncation of its last call, so calls must not overlap.
        self._lock = ForkSafeLock()
        kind: Kind = "sounds" if str(self._task).startswith(("audio", "automatic")) else "images"
        kind = "texts" if self._task in _TEXT_TASKS else kind
        self._signature = Signature(
            kind,
            inputs={kind.removesuffix("s"): TEXTS},
            outputs=_OUTPUTS.get(self._task, {"output-0": TEXTS._replace(shape=None)}),
            methods={None: Method(self._parameters())},
            allows_tags=False,
        )

    @property
    def _exposed(self) -> Any:
        return self.model

    def _predict(self, input: Any, call: Call) -> Any:
        parameters.check(call.parameters)
        if self._task == "text-classification" and _are_pairs(input):
            input = [{"text": text, "text_pair": pair} for text, pair in input]
        with self._lock:
            return self.model(input, **call.parameters)

    def _batch(self, items: list[Any], call: Call) -> Any:
        """What each item would get by itself. For most tasks, padding would change that."""
        if self._takes_lists:
            return self._predict(items, call)
        classifies = self._task == "text-classification" and all(type(i) is str for i in items)
        if not (classifies and can_pad(self.model.model, self.model.tokenizer)):
            return super()._batch(items, call)
        answers = self._predict(items, Call(None, {**call.parameters, "batch_size": len(items)}))
        return answers if "top_k" in call.parameters else [[answer] for answer in answers]

    def _parameters(self) -> frozenset[str]:
        arguments = inspect.signature(self.model._sanitize_parameters).parameters.values()
        named = {argument.name for argument in arguments if argument.kind != argument.VAR_KEYWORD}
        return (parameters.BY_TASK.get(self._task, frozenset()) | named) - parameters.NEVER


def _are_pairs(input: Any) -> bool:
    return isinstance(input, list) and all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in input
    )
