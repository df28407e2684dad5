"""adapter_config.json, as PEFT saves it."""

from ..contract.errors import InvalidModel
from ..contract.names import is_name
from .files import ModelFiles
from .record import Given

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"

_WHOLE_WEIGHTS = "model.safetensors", "model-", "pytorch_model"
# Any other way to begin training changes the base's own weights, and does so again at each load.
_HARMLESS_STARTS = True, False, "gaussian", "eva", "orthogonal"
# These do more than add a product to some of the base's layers.
_NOT_SERVED = (
    *("layer_replication", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
    *("use_bdlora", "velora_config"),
)


def is_adapter(files: ModelFiles) -> bool:
    """With a whole model beside it, it is that model."""
    return CONFIG in files.paths and not any(name.startswith(_WHOLE_WEIGHTS) for name in files.top)


def read(files: ModelFiles, base: str | None) -> Given:
    """`base` is that of modelshelf.yaml."""
    if not isinstance(config := files.json(CONFIG) if CONFIG in files.paths else None, dict):
        raise InvalidModel(f"its {CONFIG} is missing, or holds no settings: save the adapter again")
    named = config.get("base_model_name_or_path")
    if not (base or (isinstance(named, str) and is_name(named := named.removesuffix("/")))):
        raise InvalidModel(
            f"it is an adapter without its base, as {named!r:.100} can be no model's name: "
            "write `base: NAME` into a modelshelf.yaml beside it"
        )
    if (kind := str(config.get("peft_type")).upper()) != "LORA":
        raise InvalidModel(f"it is an adapter of the kind {kind:.40}, and only LoRA is served")
    if (start := config.get("init_lora_weights", True)) not in _HARMLESS_STARTS:
        raise InvalidModel(
            f"it was begun with {start!r:.40}, which changes the base: save it as a plain LoRA, "
            "with path_initial_model_for_weight_conversion, or save merge_and_unload()"
        )
    if key := next(filter(config.get, _NOT_SERVED), None):
        raise InvalidModel(
            f"its {key} is not served: save the result of merge_and_unload(), "
            "or give a loader= that opens it with PEFT"
        )
    if not (weights := next((name for name in WEIGHTS if name in files.paths), None)):
        raise InvalidModel(f"it has no {WEIGHTS[0]}: upload that")
    runs_code = "the pickle of its weights" if weights == WEIGHTS[1] else None
    return {"format": "peft", "base": base or named, "config": config, "runs_code": runs_code}
