"""Sequence to sequence, such as T5 and BART, for which transformers has no pipeline."""

from typing import Any

import torch

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from ..._protocols.signature import Call, Method, Signature
from ..._threads.locks import ForkSafeLock
from .._base import RuntimeModel
from . import parameters
from .pipeline import TEXTS

_DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": None}


class Seq2SeqModel(RuntimeModel):
    """It gives what `generate` gives for each text alone, decoded."""

    def __init__(self, model: Any, tokenizer: Any, task: str) -> None:
        self.model, self.tokenizer, self._lock = model, tokenizer, ForkSafeLock()
        # T5 has a prefix and defaults for each of its tasks.
        tasks = getattr(model.config, "task_specific_params", None) or {}
        languages = [name for name in tasks if name.startswith("translation_")]
        task = task.replace("-", "_")
        if languages and task.startswith("translation_") and task not in languages:
            raise InvalidModel(f"it has no task {task}: choose among {', '.join(languages)}")
        self._defaults = dict(tasks.get(task, {}))
        known = parameters.GENERATION | {"truncation", "prefix", *_DECODING}
        outputs = {"generated_text": TEXTS}
        self._signature = Signature(
            "texts", {"text": TEXTS}, outputs, {None: Method(known)}, allows_tags=False
        )

    def _predict(self, input: Any, call: Call) -> Any:
        parameters.check(call.parameters)
        texts = [input] if isinstance(input, str) else input
        if not (isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)):
            raise BadRequest("the model takes a text, or a list of texts")
        answers = [self._generate(text, {**self._defaults, **call.parameters}) for text in texts]
        if isinstance(input, str):
            return answers[0]
        return [sequences[0] if len(sequences) == 1 else sequences for sequences in answers]

    def _generate(self, text: str, options: dict[str, Any]) -> list[dict[str, str]]:
        decoding = {name: options.pop(name, usual) for name, usual in _DECODING.items()}
        text, truncation = options.pop("prefix", "") + text, options.pop("truncation", False)
        with self._lock:
            tokens = self.tokenizer(
                text, truncation=truncation, return_token_type_ids=False, return_tensors="pt"
            )
        with torch.no_grad():
            sequences = self.model.generate(**tokens.to(self.model.device), **options)
        return [{"generated_text": self.tokenizer.decode(ids, **decoding)} for ids in sequences]
