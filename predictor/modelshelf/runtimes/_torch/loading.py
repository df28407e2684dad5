"""Opens each kind of file that torch saves."""

import copy
import pickle
import zipfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._threads.locks import ForkSafeLock
from .._options import Options
from .exported import ExportedModel
from .model import TorchModel
from .script import ScriptModel

# Where training code commonly puts the weights in a checkpoint.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
_deserializing = ForkSafeLock()  # torch.export keeps its deserializer in a global.


def load(folder: Path, settings: ModelSettings, options: Options) -> TorchModel:
    file, may_map = folder / settings.file, options.may_map(folder)
    if settings.format == "safetensors":
        shards = (
            sorted(file.parent.glob("[!.]*-of-*.safetensors")) if "-of-" in file.name else [file]
        )
        loaded = map(safetensors.torch.load_file, shards)
        weights = {name: tensor for shard in loaded for name, tensor in shard.items()}
        if not may_map:
            weights = {name: tensor.clone() for name, tensor in weights.items()}
        return TorchModel(_filled(file, weights, options), options)
    members = _members(file)
    if "archive_format" in members or "serialized_exported_program.json" in members:
        options.require_trust(f"the exported program {file.name}")
        return _exported(file, options)
    if "constants.pkl" in members:
        options.require_trust(f"the TorchScript in {file.name}")
        module = torch.jit.load(file, map_location=options.device).eval()
        return ScriptModel(module, settings, options)
    saved = _unpickled(file, may_map and bool(members), options)
    if isinstance(saved, torch.nn.Module):
        return TorchModel(saved.to(options.device).eval(), options)
    nested = (saved[key] for key in _WEIGHT_KEYS if isinstance(saved.get(key), Mapping))
    return TorchModel(_filled(file, next(nested, saved), options), options)


def _members(file: Path) -> set[str]:
    if not zipfile.is_zipfile(file):
        return set()
    with zipfile.ZipFile(file) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}


def _exported(file: Path, options: Options) -> TorchModel:
    if not torch.cuda.is_available() and _mentions_cuda(file):  # torch has no map_location here.
        raise InvalidModel(
            f"{file.name} was exported on a GPU, and there is none: export it on the CPU"
        )
    # From a path, torch insists on the suffix .pt2.
    with _deserializing, open(file, "rb") as opened:
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(torch.export.load(opened), options.device)
        module = program.module()
    # No eval(): an exported module has the mode that it was exported in, and refuses another.
    return ExportedModel(program, module, options)


def _mentions_cuda(file: Path) -> bool:
    with zipfile.ZipFile(file) as archive:
        graphs = (archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        return any(b'"type": "cuda"' in graph for graph in graphs)


def _unpickled(file: Path, mappable: bool, options: Options) -> Any:
    try:
        return torch.load(file, map_location="cpu", mmap=mappable, weights_only=True)
    except pickle.UnpicklingError:
        options.require_trust(f"{file.name} is damaged, or is a pickle of more than weights, which")
        return torch.load(file, map_location="cpu", mmap=mappable, weights_only=False)


def _filled(file: Path, weights: Mapping[str, Any], options: Options) -> Any:
    """The user's module with these very tensors in it, so that mapped ones stay mapped."""
    if options.module is None:
        raise InvalidModel(f"{file.name} {options.NEEDS_MODULE}")
    if isinstance(options.module, torch.nn.Module):
        module = _assigned(copy.deepcopy(options.module), weights)  # Other models may use it too.
    else:
        with torch.device("meta"):  # so that it allocates no weights only to have them replaced
            module = _assigned(options.module(), weights)
        if _has_meta_tensors(module):  # It computes some that are not saved.
            module = _assigned(options.module(), weights)
    return module.to(options.device).eval()


def _assigned(module: Any, weights: Mapping[str, Any]) -> Any:
    for wrapper in ("module.", "_orig_mod."):  # what DataParallel and torch.compile add
        if weights.keys().isdisjoint(module.state_dict()):
            weights = {name.removeprefix(wrapper): tensor for name, tensor in weights.items()}
    try:
        module.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InvalidModel(f"the weights do not fit the module that was given: {error}") from None
    return module


def _has_meta_tensors(module: Any) -> bool:
    attributes = (value for part in module.modules() for value in vars(part).values())
    tensors = chain(module.buffers(), filter(torch.is_tensor, attributes))
    return any(tensor.is_meta for tensor in tensors)
