"""From an adapter's folder and its loaded base to a model that is called like any of its task."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._base import RuntimeModel
from ..._options import Options
from ..pipeline import PipelineModel
from ..pretrained import Pretrained
from ..question_answering import QuestionAnswerer
from ..seq2seq import Seq2SeqModel
from ..transformers import task_of
from .model import Adapter
from .networks import misfit, template_for
from .weights import adapted

# For each of PEFT's task types, the table that has the class for a kind of base.
_CLASSES = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_TOKENIZER_FILES = ("tokenizer", "vocab", "merges", "spiece", "special_tokens", "added_tokens")
_ONE_PASS_TASKS = "text-classification", "token-classification", "feature-extraction"


def load(folder: Path, settings: ModelSettings, options: Options) -> RuntimeModel:
    folder, served = folder / settings.file, options.base
    if not isinstance(base := served and served._pretrained, Pretrained):
        raise InvalidModel(
            f"its base {settings.base!r} is no text model that transformers or "
            "sentence-transformers has loaded: name the one that it was trained on as `base`"
        )
    assert served
    template = template_for(base, _class_for(settings, base), options)
    network, own_tensors = adapted(template, folder)
    is_sentence_model = hasattr(served.model, "modalities") and not settings.task
    if is_sentence_model and type(network) is type(base.network):
        model, task = _like_sentence_model(served, base, network, folder), _ONE_PASS_TASKS[-1]
    else:
        config = {"architectures": [type(network).__name__]}
        task = task_of(ModelSettings(task=settings.task, config=config))
        model = _for_task(task, network, _tokenizer(folder, base))
    return Adapter(model, network, template, own_tensors, base, task in _ONE_PASS_TASKS)


def _class_for(settings: ModelSettings, base: Pretrained) -> Any:
    if table := _CLASSES.get(str(task := settings.config.get("task_type"))):
        if (kind := getattr(modeling_auto, table).get(type(base.network.config), None)) is None:
            raise misfit(f"has no class for the task {task}")
        return kind[0] if isinstance(kind, tuple) else kind
    named = (settings.config.get("auto_mapping") or {}).get("base_model_class")
    kind = getattr(transformers, str(named), None)
    is_known = isinstance(kind, type) and getattr(kind, "config_class", None) is type(
        base.network.config
    )
    return kind if is_known else type(base.network)


def _for_task(task: str, network: Any, tokenizer: Any) -> Any:
    if task == "question-answering":
        return QuestionAnswerer(network, tokenizer, task)
    if network.config.is_encoder_decoder and network.can_generate():
        return Seq2SeqModel(network, tokenizer, task)
    parts = {"model": network, "tokenizer": tokenizer, "device": network.device}
    return PipelineModel(transformers.pipeline(task, **parts))


def _like_sentence_model(served: Any, base: Pretrained, network: Any, folder: Path) -> Any:
    """The base's pooling and other modules, around the adapter's network."""
    if (listed := folder / "modules.json").exists():
        kinds = [module["type"].rpartition(".")[2] for module in json.loads(listed.read_bytes())]
        has_weights = any(folder.glob("*/*.safetensors")) or any(folder.glob("*/*.bin"))
        if has_weights or kinds != [type(module).__name__ for module in served.model]:
            raise misfit("has other modules after its network")
    return type(served)(_with_replaced(served.model, base.network, network))


def _with_replaced(module: Any, old: Any, new: Any) -> Any:
    if module is old or not any(inner is old for inner in module.modules()):
        return new if module is old else module
    twin = copy.copy(module)
    twin._modules = {name: _with_replaced(m, old, new) for name, m in module._modules.items()}
    return twin


def _tokenizer(folder: Path, base: Pretrained) -> Any:
    files = sorted(file for file in folder.iterdir() if file.name.startswith(_TOKENIZER_FILES))
    if not files:
        return base.tokenizer
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    if (tokenizer := base.tokenizers.get(digest)) is None:
        tokenizer = base.tokenizers[digest] = transformers.AutoTokenizer.from_pretrained(
            folder, config=base.network.config, trust_remote_code=False
        )
    return tokenizer
