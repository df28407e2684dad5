"""The parameters that a request may give to transformers.

They are listed, as its functions ignore some names, and take others for a path or for code.
"""

from collections.abc import Mapping
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest

TOKENIZER = frozenset({"truncation", "max_length", "padding", "add_special_tokens"})
GENERATION = frozenset(
    {"max_new_tokens", "min_new_tokens", "max_length", "min_length", "max_time", "early_stopping"}
    | {"do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"}
    | {"num_beams", "num_return_sequences", "length_penalty"}
    | {"repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"}
    | {"eos_token_id", "pad_token_id", "forced_bos_token_id", "decoder_start_token_id"}
)
# Those that a pipeline takes without naming them.
BY_TASK = {
    "text-classification": TOKENIZER,
    "text-generation": GENERATION | {"add_special_tokens", "padding"},
    "zero-shot-classification": frozenset(
        {"candidate_labels", "hypothesis_template", "multi_label"}
    ),
    "zero-shot-image-classification": frozenset({"candidate_labels", "hypothesis_template"}),
    "object-detection": frozenset({"threshold"}),
    "image-segmentation": frozenset({"threshold", "mask_threshold", "subtask"}),
    "image-feature-extraction": frozenset({"pool"}),
    "automatic-speech-recognition": GENERATION | {"language", "task"},
}
NEVER = frozenset({"processor_kwargs", "return_type", "timeout"})

# What may stand inside one such as `tokenizer_kwargs`.
_NESTED = TOKENIZER | GENERATION | {"language", "task"}
# The library fails deep inside on other values of these, which would look like the model's fault.
_LEAST = {
    **dict.fromkeys(["top_k", "stride", "min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["max_length", "max_new_tokens", "num_beams", "num_return_sequences"], 1),
    "truncate_dim": 1,
}
_CHOICES = {
    "aggregation_strategy": ("none", "simple", "first", "average", "max"),
    "function_to_apply": ("sigmoid", "softmax", "none"),
}


def check(parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        if value is None:
            continue
        if name in _LEAST and not (isinstance(value, int) and _LEAST[name] <= value < 2**31):
            raise BadRequest(f"{name} must be a whole number, at least {_LEAST[name]}")
        if name in _CHOICES and not (isinstance(value, str) and value.lower() in _CHOICES[name]):
            raise BadRequest(f"{name} must be one of {', '.join(_CHOICES[name])}")
        if name.endswith("_kwargs"):
            if not (isinstance(value, Mapping) and value.keys() <= _NESTED):
                raise BadRequest(f"{name} may hold only {', '.join(sorted(_NESTED))}")
            check(value)
