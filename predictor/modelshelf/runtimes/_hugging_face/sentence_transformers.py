"""sentence-transformers: embedders and cross-encoders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import sentence_transformers
from sentence_transformers.base.modality import infer_modality
from transformers import PreTrainedModel

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.hugging_face import EMBEDDING, RANKING
from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._protocols.payloads import as_records
from ..._protocols.signature import Call, Method, Signature, Spec
from ..._threads.locks import ForkSafeLock
from .._base import RuntimeModel
from .._options import Options
from . import parameters
from .load_lock import guard_from_pretrained
from .padding import ignores_padding
from .pipeline import TEXTS
from .pretrained import Pretrained
from .transformers import copy_out_of_files

_FLOATS = numpy.dtype("float32")
_PROMPTS = frozenset({"prompt", "prompt_name"})
_PAIRS = (("text", "text_pair"), ("query", "document"), ("query", "text"))


def load(folder: Path, settings: ModelSettings, options: Options) -> RuntimeModel:
    if settings.task not in (EMBEDDING, RANKING):
        raise InvalidModel(f"the task of such a model is {EMBEDDING} or {RANKING}: correct that")
    guard_from_pretrained()
    is_ranker = settings.task == RANKING
    model = getattr(sentence_transformers, "CrossEncoder" if is_ranker else "SentenceTransformer")(
        str(folder / settings.file),
        device=options.device,
        local_files_only=True,
        trust_remote_code=options.trust_code,
    )
    if not options.may_map(folder):
        copy_out_of_files(model)
    served = Ranker(model) if is_ranker else Embedder(model)
    if network := served._network:
        place = Path(network.name_or_path)
        served._pretrained = Pretrained(place, network, model.tokenizer, served._lock)
    return served


class _TextModel(RuntimeModel):
    def __init__(self, model: Any) -> None:
        self.model, self._lock = model, ForkSafeLock()  # Its tokenizer keeps state between calls.
        self._network = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)

    def _run(self, method: str, *inputs: Any, call: Call) -> Any:
        parameters.check(call.parameters)
        with self._lock:
            return getattr(self.model, method)(*inputs, show_progress_bar=False, **call.parameters)

    def _are_texts(self, values: Any) -> bool:
        """A model that also takes images would open a text that looks like a path or an address."""
        kinds = self.model.modalities
        return isinstance(values, list | tuple) and all(
            isinstance(value, str) and infer_modality(value, kinds) == "text" for value in values
        )


class Embedder(_TextModel):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        vectors = Spec(_FLOATS, (-1, model.get_embedding_dimension() or -1))
        method = Method(_PROMPTS | {"normalize_embeddings", "truncate_dim", "precision"}, vectors)
        methods = dict.fromkeys([None, "encode", "encode_query", "encode_document"], method)
        self._signature = Signature("texts", {"text": TEXTS}, methods=methods, allows_tags=False)

    def _predict(self, input: Any, call: Call) -> Any:
        input = input.tolist() if hasattr(input, "tolist") else input
        if not self._are_texts([input] if isinstance(input, str) else input):
            raise BadRequest("the model takes a text, or a list of texts")
        return self._run(call.method or "encode", input, call=call)

    def _batch(self, items: list[Any], call: Call) -> Any:
        lists = [[item] if isinstance(item, str) else item for item in items]
        # With `precision`, the vectors are scaled to the texts of one call.
        may_join = "precision" not in call.parameters and all(map(self._are_texts, lists))
        if not may_join or (self._network and not ignores_padding(self._network)):
            return super()._batch(items, call)
        vectors = iter(self._predict([text for texts in lists for text in texts], call))
        answers = [numpy.array([next(vectors) for _ in texts]) for texts in lists]
        return [a[0] if isinstance(i, str) else a for a, i in zip(answers, items, strict=True)]


class Ranker(_TextModel):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        scores = Spec(_FLOATS, (-1,) if model.num_labels == 1 else (-1, model.num_labels))
        predict = Method(_PROMPTS | {"apply_softmax"}, scores)
        rank = Method(_PROMPTS | {"top_k", "return_documents"}, TEXTS)
        self._signature = Signature(
            "texts",
            {"text": TEXTS, "text_pair": TEXTS},
            methods={None: predict, "predict": predict, "rank": rank},
            allows_tags=False,
        )

    def _predict(self, input: Any, call: Call) -> Any:
        input = input.tolist() if hasattr(input, "tolist") else input
        if call.method == "rank":
            return (
                [self._rank(i, call) for i in input]
                if type(input) is list
                else self._rank(input, call)
            )
        if isinstance(input, Mapping) and all(isinstance(v, list) for v in input.values()):
            if len(set(map(len, input.values()))) > 1:
                raise BadRequest("send as many texts of each kind")
            input = as_records(input)
        is_one = not isinstance(input, list | tuple) or self._are_texts(input)
        pairs = self._pair(input) if is_one else list(map(self._pair, input))
        return self._run("predict", pairs, call=call)

    def _pair(self, pair: Any) -> Any:
        if isinstance(pair, Mapping):
            pair = next(([pair[a], pair[b]] for a, b in _PAIRS if pair.keys() == {a, b}), None)
        if not (self._are_texts(pair) and len(pair) == 2):
            raise BadRequest('the model takes pairs: [TEXT, TEXT], or {"text": …, "text_pair": …}')
        return list(pair)

    def _rank(self, input: Any, call: Call) -> Any:
        query, documents = (
            (input.get("query"), input.get("documents")) if type(input) is dict else (0, 0)
        )
        if not (self._are_texts([query]) and self._are_texts(documents)):
            raise BadRequest('rank takes {"query": TEXT, "documents": [TEXT, …]}')
        return self._run("rank", query, documents, call=call)
