"""An adapter on a sentence-transformers base.

It has the base's pooling, prompts and longest text, unless its own folder has saved others.
"""

import copy
import json
from pathlib import Path
from typing import Any

from modelshelf_sidecar.model_settings.files import ModelFiles

from ..pretrained import Pretrained
from .networks import misfit
from .tokenizer import tokenizer_for

_MODULES = "modules.json"


def sentence_model(base_model: Any, base: Pretrained, network: Any, folder: Path) -> Any:
    """A copy of the base's SentenceTransformer or CrossEncoder, around the adapter's network."""
    model = _with_replaced(base_model, base.network, network)
    if (folder / _MODULES).exists():
        _take_modules(model, folder)
    if saved := _saved(folder / "config_sentence_transformers.json"):
        _take_settings(model, saved)
    _take_tokenizer(model, base, folder)
    return model


def _with_replaced(module: Any, old: Any, new: Any) -> Any:
    """Only the modules on the way to `old` are copied, and the others are shared."""
    if module is old:
        return new
    if not any(inner is old for inner in module.modules()):
        return module
    twin = copy.copy(module)
    twin._modules = {name: _with_replaced(m, old, new) for name, m in module._modules.items()}
    return twin


def _take_modules(model: Any, folder: Path) -> None:
    """Those that follow the network, such as the pooling."""
    files = ModelFiles.at(folder)
    listed = files.json(_MODULES)
    kinds = [entry["type"].rpartition(".")[2] for entry in listed]
    if kinds != [type(module).__name__ for module in model] or any(folder.glob("*/*.bin")):
        raise misfit("has other modules after its network")
    for name, entry in list(zip(model._modules, listed, strict=True))[1:]:
        if f"{entry['path']}/config.json" in files.paths:
            own = type(model._modules[name]).load(str(folder / entry["path"]))
            model._modules[name] = own.to(model.device, model.dtype).eval()


def _take_settings(model: Any, saved: dict[str, Any]) -> None:
    activation = str(saved.get("activation_fn") or "").rpartition(".")[2]
    if activation and activation != type(getattr(model, "activation_fn", None)).__name__:
        raise misfit(f"has another activation than {activation}")
    usual = dict.fromkeys(model.prompts.keys() & {"query", "document"}, "")
    model.prompts = usual | (saved.get("prompts") or {})
    model.default_prompt_name = saved.get("default_prompt_name")
    model.truncate_dim = saved.get("truncate_dim")


def _take_tokenizer(model: Any, base: Pretrained, folder: Path) -> None:
    first = model[0]
    # With do_lower_case, the library has built that into the base's tokenizer.
    if getattr(first, "processor", None) is base.tokenizer and not first.do_lower_case:
        first.processor = tokenizer_for(folder, base, model_max_length=_longest(base, folder))


def _longest(base: Pretrained, folder: Path) -> int:
    """In tokens. Older releases save it with the module, and newer ones with the tokenizer."""
    saved = None
    if (folder / _MODULES).exists():
        saved = _saved(folder / "sentence_bert_config.json").get("max_seq_length")
        saved = saved or _saved(folder / "tokenizer_config.json").get("model_max_length")
    longest = int(saved or base.tokenizer.model_max_length)
    positions = getattr(base.network.config, "max_position_embeddings", 0)
    return min(longest, positions) if positions > 0 else longest


def _saved(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
