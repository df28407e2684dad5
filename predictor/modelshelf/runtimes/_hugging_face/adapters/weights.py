"""Puts an adapter's weights into a network of its own."""

import copy
import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.adapter import WEIGHTS

from ..load_lock import building
from .networks import Template, misfit, network_like, tensors_of

_PREFIX, _LORA = "base_model.model.", ".lora_"
# With bias="all", PEFT saves a head's biases twice more, under the names of its wrapper's parts.
_IN_WRAPPER = re.compile(r"\.(modules_to_save|original_module)\.")
_HEADS = "classifier.out_proj.weight", "classification_head.out_proj.weight"
_HEADS_OF_ONE_LAYER = "classifier.weight", "score.weight"


def adapted(template: Template, folder: Path) -> tuple[Any, set[str]]:
    """The network, and the names of the tensors that it has in place of the base's."""
    config, weights = peft.LoraConfig.from_pretrained(str(folder)), _read(folder)
    low_rank = {name: tensor for name, tensor in weights.items() if _LORA in name}
    own = _with_tied(template, config, {n: t for n, t in weights.items() if n not in low_rank})
    # A pooler that the base lacks is of no use to embeddings either.
    needed = template.untrained if template.network.base_model is not template.network else ()
    if lacking := sorted(set(needed) - own.keys()):
        raise InvalidModel(
            f"neither it nor its base has {lacking[0]}, so its answers would be random: "
            "train it with that part in modules_to_save"
        )
    network = network_like(template, own, _config_for(template, folder, own))
    if low_rank:
        _add_low_rank_layers(network, config, low_rank)
    return network.eval(), set(own)


def _read(folder: Path) -> dict[str, Any]:
    """Into memory, as it is small, and a local file may be overwritten."""
    safe, pickled = (folder / name for name in WEIGHTS)
    weights = (
        load(safe.read_bytes()) if safe.exists() else torch.load(pickled, "cpu", weights_only=True)
    )
    return {
        name.removeprefix(_PREFIX).replace(".base_layer.", "."): tensor
        for name, tensor in weights.items()
        if not _IN_WRAPPER.search(name)
    }


def _with_tied(template: Template, config: Any, own: dict[str, Any]) -> dict[str, Any]:
    """Adds the tensors that are tied to the adapter's own, as a head may be to the embeddings.

    PEFT writes a saved tensor in place, which changes those too. Only modules_to_save are copies.
    """
    places = {name: tensor.data_ptr() for name, tensor in tensors_of(template.network)}
    copied = tuple(config.modules_to_save or ())
    in_place = {
        places[name]: tensor
        for name, tensor in own.items()
        if name in places and not name.rpartition(".")[0].endswith(copied)
    }
    return {name: in_place[place] for name, place in places.items() if place in in_place} | own


def _config_for(template: Template, folder: Path, own: dict[str, Any]) -> Any:
    """The base's, with the adapter's labels and its number of tokens."""
    config = copy.deepcopy(template.network.config)
    if (folder / "config.json").exists():
        saved = type(config).from_pretrained(folder)
        for key in "id2label", "label2id", "problem_type", "pad_token_id":
            setattr(config, key, getattr(saved, key, None))
    head = next((own[name] for name in (*_HEADS, *_HEADS_OF_ONE_LAYER) if name in own), None)
    if head is not None and len(head) != config.num_labels:
        config.num_labels = len(head)
    if (embeddings := _embeddings(template.network, own)) is not None:
        config.vocab_size = len(embeddings)
    return config


def _embeddings(network: Any, own: dict[str, Any]) -> Any:
    """The adapter's own table of tokens, which PEFT saves if tokens were added for the training."""
    table = network.get_input_embeddings() if own else None
    name = next((name for name, module in network.named_modules() if module is table), None)
    return own.get(f"{name}.weight")


def _add_low_rank_layers(network: Any, config: Any, low_rank: dict[str, Any]) -> None:
    """Has PEFT wrap just the layers that the file has weights for. The heads are in place."""
    targets = {name.partition(_LORA)[0] for name in low_rank}
    if unknown := targets - {name for name, _ in network.named_modules()}:
        raise misfit(f"has no layer {min(unknown)}")
    config.target_modules = "|".join(map(re.escape, sorted(targets)))
    config.task_type = config.modules_to_save = config.base_model_name_or_path = None
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.init_lora_weights, config.inference_mode, config.bias = True, True, "none"
    with building:
        wrapped = peft.get_peft_model(network, config)
    try:
        said = peft.set_peft_model_state_dict(
            wrapped, {_PREFIX + n: t for n, t in low_rank.items()}
        )
    except RuntimeError as error:
        raise misfit(f"has other sizes ({str(error).splitlines()[-1].strip()})") from None
    if odd := [*said.unexpected_keys, *(name for name in said.missing_keys if _LORA in name)]:
        raise InvalidModel(
            f"its weights and its adapter_config.json differ in {odd[0]}: save it again"
        )
