"""Finds the answer to a question in a context, for which transformers has no pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from modelshelf_sidecar.contract.errors import BadRequest

from ..._protocols.payloads import as_records
from ..._protocols.signature import Call, Method, Signature, Spec
from ..._threads.locks import ForkSafeLock
from .._base import RuntimeModel
from .pipeline import FLOATS, TEXTS

_DEFAULTS = {
    "top_k": 1,
    "max_answer_len": 15,
    "max_seq_len": 384,
    "doc_stride": 128,
    "handle_impossible_answer": False,
}
_PLACES = Spec(numpy.dtype("int64"), (-1,))


class QuestionAnswerer(RuntimeModel):
    """An answer's score is the probability of its first token times that of its last."""

    def __init__(self, model: Any, tokenizer: Any, task: str) -> None:
        self.model, self.tokenizer, self._lock = model, tokenizer, ForkSafeLock()
        self._signature = Signature(
            "texts",
            {"question": TEXTS, "context": TEXTS},
            {"score": FLOATS, "start": _PLACES, "end": _PLACES, "answer": TEXTS},
            {None: Method(frozenset(_DEFAULTS))},
            allows_tags=False,
        )

    def _predict(self, input: Any, call: Call) -> Any:
        options = {**_DEFAULTS, **call.parameters}
        for name, value in options.items():
            if type(value) is not type(_DEFAULTS[name]) or (type(value) is int and value < 1):
                raise BadRequest(f"{name} must be like {_DEFAULTS[name]}, and is {value!r:.40}")
        if isinstance(input, Mapping) and all(isinstance(v, list) for v in input.values()):
            if len(set(map(len, input.values()))) > 1:
                raise BadRequest("send as many contexts as questions")
            input = as_records(input)
        if isinstance(input, list):
            return [self._answer(pair, options) for pair in input]
        return self._answer(input, options)

    def _answer(self, pair: Any, options: dict[str, Any]) -> Any:
        texts = (
            [pair.get(key) for key in self._signature.inputs] if isinstance(pair, Mapping) else [0]
        )
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise BadRequest(
                'the model takes {"question": TEXT, "context": TEXT}, or a list of those'
            )
        question, context = map(str, texts)
        best: dict[tuple[int, int], float] = {}
        for span, score in self._spans(question, context, options):
            # No answer is likely only if it is so in every window.
            best[span] = (min if span == (0, 0) else max)(score, best.get(span, score))
        answers = [
            {"score": best[start, end], "start": start, "end": end, "answer": context[start:end]}
            for start, end in sorted(best, key=best.__getitem__, reverse=True)[: options["top_k"]]
        ]
        if not answers:
            raise BadRequest("the context has no words that the model can read")
        return answers[0] if options["top_k"] == 1 else answers

    def _spans(
        self, question: str, context: str, options: dict[str, Any]
    ) -> Iterator[tuple[tuple[int, int], float]]:
        """The best spans of characters in each window of the context, with their scores."""
        windows = self._windows(question, context, options)
        for index, offsets in enumerate(windows["offset_mapping"]):
            inputs = {
                name: torch.tensor([windows[name][index]], device=self.model.device)
                for name in self.tokenizer.model_input_names
            }
            with torch.no_grad():
                output = self.model(**inputs)
            # The first token stands for no answer.
            places = [0, *(p for p, part in enumerate(windows.sequence_ids(index)) if part == 1)]
            starts, ends = (
                logits[0, places].float().softmax(0).cpu()
                for logits in (output.start_logits, output.end_logits)
            )
            if options["handle_impossible_answer"]:
                yield (0, 0), float(starts[0] * ends[0])
            scores = torch.outer(starts[1:], ends[1:]).triu().tril(options["max_answer_len"] - 1)
            top = scores.flatten().topk(min(options["top_k"], int(scores.count_nonzero())))
            for score, place in zip(top.values.tolist(), top.indices.tolist(), strict=True):
                first, last = divmod(place, len(scores))
                yield (offsets[places[first + 1]][0], offsets[places[last + 1]][1]), score

    def _windows(self, question: str, context: str, options: dict[str, Any]) -> Any:
        length = min(options["max_seq_len"], self.tokenizer.model_max_length)
        with self._lock:
            room = length - len(self.tokenizer(question, "")["input_ids"]) - 2
            if room < 2:
                raise BadRequest(f"the question leaves none of the {length} tokens for the context")
            return self.tokenizer(
                question,
                context,
                truncation="only_second",
                max_length=length,
                stride=min(options["doc_stride"], room // 2),
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
