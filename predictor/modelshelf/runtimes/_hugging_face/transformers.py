"""A transformers folder, loaded for the task that its architecture is made for."""

from itertools import chain
from pathlib import Path
from typing import Any

import torch  # noqa: F401 (transformers imports without it, and then fails obscurely)
import transformers
from transformers.models.auto import modeling_auto

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings, NeedsSetup

from .._base import RuntimeModel
from .._options import Options
from .load_lock import guard_from_pretrained
from .pipeline import PipelineModel
from .pretrained import Pretrained
from .question_answering import QuestionAnswerer
from .seq2seq import Seq2SeqModel

# transformers can name a model's task only by asking the Hub, so here it comes from the tables
# of architectures behind the Auto classes. The first that lists the architecture wins.
_TASKS = {
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": "text-classification",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": "token-classification",
    "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES": "question-answering",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES": "image-classification",
    "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES": "object-detection",
    "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES": "audio-classification",
    "MODEL_FOR_CTC_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "image-text-to-text",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "text-generation",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "text2text-generation",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "fill-mask",
    "MODEL_FOR_IMAGE_MAPPING_NAMES": "image-feature-extraction",
    "MODEL_MAPPING_NAMES": "feature-extraction",
}
_OLDER_NAMES = {"T5WithLMHeadModel": "text2text-generation"}
_REMOTE_CODE_TASKS = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModel": "feature-extraction",
}
_SEQ2SEQ_TASKS = ("text2text-generation", "summarization", "translation")
_PARTS = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "feature_extractor": "AutoFeatureExtractor",
    "processor": "AutoProcessor",
}


def load(folder: Path, settings: ModelSettings, options: Options) -> RuntimeModel:
    guard_from_pretrained()
    task, path = task_of(settings), str(folder / settings.file)
    if _remote_code_task(settings) and not _built_in_task(settings):
        options.require_trust("a model that brings its own code")
    trust = {"trust_remote_code": options.trust_code}
    weights = {} if options.trust_code else {"use_safetensors": True}
    parts = {
        name: getattr(transformers, _PARTS[name]).from_pretrained(folder / part, **trust)
        for name, part in settings.parts.items()
    }
    if task == "question-answering" or task.startswith(_SEQ2SEQ_TASKS):
        wrapper: Any = QuestionAnswerer if task == "question-answering" else Seq2SeqModel
        kind = "QuestionAnswering" if wrapper is QuestionAnswerer else "Seq2SeqLM"
        network = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            path, **trust, **weights
        )
        tokenizer = parts.get("tokenizer") or transformers.AutoTokenizer.from_pretrained(
            path, **trust
        )
        model: RuntimeModel = wrapper(network.to(options.device), tokenizer, task)
    else:
        pipeline = transformers.pipeline(
            task, model=path, device=options.device, model_kwargs=weights, **trust, **parts
        )
        model, network, tokenizer = PipelineModel(pipeline), pipeline.model, pipeline.tokenizer
    if tokenizer is not None:
        model._pretrained = Pretrained(Path(path), network, tokenizer, model._lock)
    if not options.may_map(folder):
        copy_out_of_files(network)
    return model


def task_of(settings: ModelSettings) -> str:
    if task := settings.task:
        known = [
            *transformers.pipelines.get_supported_tasks(),
            "question-answering",
            *_SEQ2SEQ_TASKS,
        ]
        if not (task in known or task.startswith("translation")):
            raise InvalidModel(
                f"there is no task {task!r:.60}: choose among {', '.join(sorted(known))}"
            )
    if not (task := task or _built_in_task(settings) or _remote_code_task(settings)):
        raise NeedsSetup(
            f"no pipeline is known for the architectures {_architectures(settings)} in its "
            "config.json: name its `task` in modelshelf.yaml, or give a loader= that opens it"
        )
    return task


def copy_out_of_files(network: Any) -> None:
    """transformers leaves the weights mapped from their files."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()


def _architectures(settings: ModelSettings) -> list[str]:
    return list(map(str, settings.config.get("architectures") or []))


def _built_in_task(settings: ModelSettings) -> str | None:
    architectures = set(_architectures(settings))
    for table, task in _TASKS.items():
        for names in getattr(modeling_auto, table, {}).values():
            if not architectures.isdisjoint([names] if isinstance(names, str) else names):
                return task
    return next(filter(None, map(_OLDER_NAMES.get, architectures)), None)


def _remote_code_task(settings: ModelSettings) -> str | None:
    classes = settings.config.get("auto_map") or {}
    for auto_class, task in _REMOTE_CODE_TASKS.items():
        if str(classes.get(auto_class)).rpartition(".")[2] in _architectures(settings):
            return task
    return None
