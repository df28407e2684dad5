"""A transformers folder, as the pipeline that its architecture is made for."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import torch  # noqa: F401 (transformers imports without it, and then fails obscurely)
import transformers
from transformers.models.auto import modeling_auto

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from .._threads.locks import OneAtATime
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
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": None,  # Lest BART pass for a masked model.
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
_TEXT_TASKS = frozenset(_REMOTE_CODE_TASKS.values())
_building = OneAtATime()  # transformers patches torch's globals while it builds a model.


def load(files: ModelFiles, options: Options) -> Any:
    if options.method:
        raise InvalidModel("a pipeline has no methods to choose from: leave method= out")
    config = json.loads((files.path / "config.json").read_bytes())
    if not any(file.suffix == ".safetensors" for file in files.weights):
        options.require_trust("the pickle of its weights")
    with _building:
        return transformers.pipeline(
            _task(config, options),
            model=str(files.path),
            device=options.device,
            trust_remote_code=options.trust_code,
            model_kwargs={} if options.trust_code else {"use_safetensors": True},
        )


def batch(pipeline: Any, items: list[Any]) -> list[Any]:
    """What each item would get by itself. For most tasks, padding would change that."""
    can_pad = getattr(pipeline.tokenizer, "pad_token", None) is not None
    if pipeline.task == "text-classification" and can_pad and all(type(i) is str for i in items):
        return [[answer] for answer in pipeline(items, batch_size=len(items))]
    return list(map(pipeline, items))


def from_a_stranger(pipeline: Any, input: Any) -> Any:
    """Other pipelines than those for text take a text for a path or an address, and open it."""
    if pipeline.task in _TEXT_TASKS:
        return input
    if isinstance(input, list | tuple) or getattr(input, "dtype", None) == "O":
        return [from_a_stranger(pipeline, item) for item in input]
    if isinstance(input, bytes) and not pipeline.task.startswith(("audio", "automatic")):
        return f"data:image/*;base64,{base64.b64encode(input).decode()}"
    if isinstance(input, str | Mapping):
        raise BadRequest(
            f"a pipeline for {pipeline.task} takes a file's bytes here, and no path or address: "
            'send them as the body, as BYTES, or as {"b64": ...}'
        )
    return input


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
