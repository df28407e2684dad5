"""Tiny transformers models, and the library's answers for the tasks that have no pipeline."""

from pathlib import Path

import numpy
import pytest

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "a", "film", "!"]


def save_tiny(folder, architecture, **config):
    import transformers

    transformers.set_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(vocab_size=len(WORDS), **config))
    model.save_pretrained(folder)
    if not architecture.startswith(("ViT", "Wav")):
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        transformers.BertTokenizer(vocabulary, model_max_length=64).save_pretrained(folder)
    return model


def save_tiny_bert(folder, architecture, **config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    # Weights this large make the answers differ from text to text.
    return save_tiny(
        folder, architecture, num_hidden_layers=1, initializer_range=0.5, **sizes, **config
    )


def close_to(expected):
    """Also inside lists and dicts."""
    if isinstance(expected, dict):
        return {key: close_to(value) for key, value in expected.items()}
    if isinstance(expected, list | numpy.ndarray):
        return list(map(close_to, expected))
    return expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-5)


def generated(folder, text, **options):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    [sequence] = AutoModelForSeq2SeqLM.from_pretrained(folder).generate(ids, **options)
    return tokenizer.decode(sequence, skip_special_tokens=True)


def best_answer(folder, question, context):
    """By trying every span."""
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(question, context, return_tensors="pt")
    output = AutoModelForQuestionAnswering.from_pretrained(folder)(**tokens)
    inside = [place for place, part in enumerate(tokens.sequence_ids()) if part == 1]
    starts, ends = (
        dict(zip([0, *inside], logits[0, [0, *inside]].softmax(0).tolist(), strict=True))
        for logits in (output.start_logits, output.end_logits)
    )
    score, first, last = max(
        (starts[a] * ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 15
    )
    start, end = tokens.token_to_chars(first).start, tokens.token_to_chars(last).end
    return {"score": score, "start": start, "end": end, "answer": context[start:end]}


def published(repo):
    """A folder with a Hub model's weights, config and tokenizer. Not all mirrors list a commit."""
    from huggingface_hub import hf_hub_download, model_info

    for file in (entry.rfilename for entry in model_info(repo, revision="main").siblings):
        is_needed = file.endswith((".json", ".txt", ".model")) or file == "model.safetensors"
        if is_needed and not file.startswith("onnx/"):
            hf_hub_download(repo, file)
    return Path(hf_hub_download(repo, "config.json")).parent
