"""A transformers folder, as the pipeline that its architecture is made for."""

import json
from pathlib import Path
from typing import Any, NoReturn

import torch  # noqa: F401 (transformers imports without it, and then fails obscurely)
import transformers
from transformers.models.auto import modeling_auto

from modelshelf_sidecar.contract.errors import InvalidModel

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


def load(path: Path, trust_code: bool) -> Any:
    config = json.loads((path / "config.json").read_bytes())
    if not trust_code and not any(path.glob("model*.safetensors")):
        raise InvalidModel(
            "its weights are a pickle, which can run code: "
            "save them as safetensors, or give the Predictor trust_code=True"
        )
    return transformers.pipeline(
        _task(config, trust_code),
        model=str(path),
        trust_remote_code=trust_code,
        model_kwargs={} if trust_code else {"use_safetensors": True},
    )


def _task(config: dict[str, Any], trust_code: bool) -> str:
    architectures = config.get("architectures") or []
    for table, task in _TASKS.items():
        for names in getattr(modeling_auto, table, {}).values():
            if not {*architectures}.isdisjoint([names] if isinstance(names, str) else names):
                return task or _no_pipeline(architectures)
    for auto_class, task in _REMOTE_CODE_TASKS.items():
        if config.get("auto_map", {}).get(auto_class, "").rpartition(".")[2] in architectures:
            if not trust_code:
                raise InvalidModel("it brings its own code: give the Predictor trust_code=True")
            return task
    return _no_pipeline(architectures)


def _no_pipeline(architectures: list[str]) -> NoReturn:
    raise InvalidModel(
        f"no pipeline is known for the architectures {architectures} in its config.json: "
        "give the Predictor a loader= that builds what you want from the path"
    )
