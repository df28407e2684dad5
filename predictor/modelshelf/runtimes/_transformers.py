"""A transformers folder, as the pipeline that its architecture is made for."""

import json
from itertools import chain
from typing import Any, NoReturn

import torch  # noqa: F401 (transformers imports without it, and then fails obscurely)
import transformers
from transformers.models.auto import modeling_auto

from modelshelf_sidecar.contract.errors import InvalidModel

from .._threads.locks import ForkSafeLock
from ._files import ModelFiles
from ._options import Options

# transformers can name a model's task only by asking the Hub, so here it comes from the tables
# of architectures behind the Auto classes. The first that lists the architecture wins.
_TASKS = {
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": "text-classification",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": "token-classification",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES": "image-classification",
    "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES": "object-detection",
    "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES": "audio-classification",
    "MODEL_FOR_CTC_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "automatic-speech-recognition",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "image-text-to-text",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "text-generation",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": None,  # Or BART would count as fill-mask.
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "fill-mask",
    "MODEL_FOR_IMAGE_MAPPING_NAMES": "image-feature-extraction",
    "MODEL_MAPPING_NAMES": "feature-extraction",
}
_REMOTE_CODE_TASKS = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModel": "feature-extraction",
}
_building = ForkSafeLock()  # transformers patches torch's globals while it builds a model.


def load(files: ModelFiles, options: Options) -> Any:
    if options.method:
        raise InvalidModel("a pipeline has no methods to choose from: leave method= out")
    config = json.loads((files.path / "config.json").read_bytes())
    if not any(file.suffix == ".safetensors" for file in files.weights):
        options.require_trust("the pickle of its weights")
    with _building:
        pipeline = transformers.pipeline(
            _task(config, options),
            model=str(files.path),
            device=options.device,
            trust_remote_code=options.trust_code,
            model_kwargs={} if options.trust_code else {"use_safetensors": True},
        )
    if not options.may_map(files.path):
        _copy_out_of_files(pipeline.model)
    return pipeline


def batch(pipeline: Any, items: list[Any]) -> list[Any]:
    """What each item would get by itself. For most tasks, padding would change that."""
    can_pad = getattr(pipeline.tokenizer, "pad_token", None) is not None
    if pipeline.task == "text-classification" and can_pad and all(type(i) is str for i in items):
        return [[answer] for answer in pipeline(items, batch_size=len(items))]
    return list(map(pipeline, items))


def _copy_out_of_files(model: Any) -> None:
    """transformers leaves the weights mapped from their files."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()


def _task(config: dict[str, Any], options: Options) -> str:
    architectures = config.get("architectures") or []
    for table, task in _TASKS.items():
        for names in getattr(modeling_auto, table, {}).values():
            if not {*architectures}.isdisjoint([names] if isinstance(names, str) else names):
                return task or _no_pipeline(architectures)
    for auto_class, task in _REMOTE_CODE_TASKS.items():
        if config.get("auto_map", {}).get(auto_class, "").rpartition(".")[2] in architectures:
            options.require_trust("a model that brings its own code")
            return task
    return _no_pipeline(architectures)


def _no_pipeline(architectures: list[str]) -> NoReturn:
    raise InvalidModel(
        f"no pipeline is known for the architectures {architectures} in its config.json: "
        "give the Predictor a loader= that builds what you want from the path"
    )
