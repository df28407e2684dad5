"""From an adapter's folder and its loaded base to a model that is called like any of its task."""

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
from .sentence_model import sentence_model
from .tokenizer import tokenizer_for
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
# A call of these passes through the network once, so it can share that pass with others.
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
        model = type(served)(sentence_model(served.model, base, network, folder))
        has_one_pass = True
    else:
        config = {"architectures": [type(network).__name__]}
        task = task_of(ModelSettings(task=settings.task, config=config))
        model = _for_task(task, network, tokenizer_for(folder, base))
        has_one_pass = task in _ONE_PASS_TASKS
    return Adapter(model, network, template, own_tensors, base, has_one_pass)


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
