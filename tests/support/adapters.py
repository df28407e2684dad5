"""Adapters as PEFT saves them, and PEFT's own answers for each alone."""

from pathlib import Path

TASKS = {
    "SEQ_CLS": ("AutoModelForSequenceClassification", "text-classification"),
    "TOKEN_CLS": ("AutoModelForTokenClassification", "token-classification"),
    "FEATURE_EXTRACTION": ("AutoModel", "feature-extraction"),
    "CAUSAL_LM": ("AutoModelForCausalLM", "text-generation"),
}


def _network(base, task, labels):
    import transformers

    names = {"id2label": dict(enumerate(labels))} if labels else {}
    kind = getattr(transformers, TASKS[task][0])
    return kind.from_pretrained(base, ignore_mismatched_sizes=True, **names)


def save_adapter(folder, base, seed, task="SEQ_CLS", labels=None, named="base", **lora):
    """With random weights, since a new adapter changes no answer."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type=task, **{"init_lora_weights": False, "r": 2, **lora})
    model = peft.get_peft_model(_network(base, task, labels), config)
    for name, tensor in model.named_parameters():
        if tensor.requires_grad and "lora_" not in name:  # such as a head, or the biases
            tensor.data += torch.randn_like(tensor) / 10
    model.peft_config["default"].base_model_name_or_path = named
    model.save_pretrained(folder, save_embedding_layers=False)
    if labels:
        model.config.save_pretrained(folder)
    return Path(folder)


def own_pipeline(folder, base, task="SEQ_CLS", labels=None):
    import peft
    import transformers

    model = peft.PeftModel.from_pretrained(_network(base, task, labels), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    return transformers.pipeline(TASKS[task][1], model=model.get_base_model(), tokenizer=tokenizer)
