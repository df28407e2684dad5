"""The parameters that a request may give to transformers.

They are listed, as its functions ignore some names, and take others for a path or for code.
"""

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
NEVER = frozenset({"generate_kwargs", "processor_kwargs", "return_type", "timeout"})
