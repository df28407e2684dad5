"""Picks one set of weights from a repo that has a copy for every framework."""

import posixpath
import re
from collections import defaultdict

from ...contract.errors import InvalidModel

# The best first. Each also has the index of its shards, and whatever else is of use only with it.
_FAMILIES = {
    "safetensors": r".*\.safetensors(\.index.*\.json)?",
    "torch": r"(?!openvino|ggml).*model.*\.bin(\.index.*\.json)?|.*\.(pt|pth|ckpt)",
    "onnx": r".*\.onnx([._]data(_\d+)?)?",
    "gguf": r".*\.gguf|ggml.*\.bin",
    "tensorflow": r".*\.(h5|keras)(\.index\.json)?",
    "flax": r".*\.msgpack(\.index\.json)?",
    "others": r".*\.(tflite|ot|mlmodel|nemo)|openvino.*\.(bin|xml)",
}
_RANKS = {family: rank for rank, family in enumerate(_FAMILIES)}
_FOR_TORCH = {"safetensors", "torch"}
_TRAINING = re.compile(
    r"(.*/)?((optimizer|scheduler|scaler|rng_state\w*)\.(pt|pth|bin)|training_args\.bin)"
    r"|(checkpoint-\d+|global_step\d+|last-checkpoint|runs)/.*"
)
_EXPORTS = re.compile(r"(original|metal|coreml|.*\.mlpackage)/.*")
_SHARD = re.compile(r"-\d+-of-\d+")
_PRECISION = re.compile(
    r"[._-](fp\d+|bf16|u?int\d(f16)?|q\d(f16)?|qu?int8\w*|quantized|bnb4|o[1-4]|non_ema|ema)(?=\.)"
)
_WHOLE_MODEL = re.compile(r"model|pytorch_model|consolidated|checkpoint|weights")


def one_set(paths: list[str]) -> list[str]:
    """The paths of the best set of weights, and of all the files that are not weights."""
    paths = [path for path in paths if not _TRAINING.fullmatch(path)]
    if any(_family(path) and not _EXPORTS.fullmatch(path) for path in paths):
        paths = [path for path in paths if not _EXPORTS.fullmatch(path)]
    weights = set(filter(_family, paths))
    weights -= _extras(weights)
    groups: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
    for path in weights:  # An adapter is no copy of the base model beside it.
        groups[posixpath.dirname(path), _stem(path).startswith("adapter")].append(path)
    best = {group: _best_family(files) for group, files in groups.items()}
    if "model_index.json" in paths and len(best) > 1:
        best.pop(("", False), None)  # A diffusers pipeline has copies beside its parts' folders.
    first = min(best.values(), key=_RANKS.__getitem__, default="")
    wanted = _FOR_TORCH if first in _FOR_TORCH else {first}
    kept = {
        path
        for group, family in best.items()
        if family in wanted
        for path in _without_copies([p for p in groups[group] if _family(p) == family])
    }
    _check_one_gguf(kept)
    emptied = {folder for folder, _ in groups} - set(map(posixpath.dirname, kept)) - {""}
    gone = tuple(f"{folder}/" for folder in emptied)
    return [p for p in paths if p in kept or not (p in weights or p.startswith(gone))]


def _extras(weights: set[str]) -> set[str]:
    """A .pt file with a name of its own is most often a head, a voice or some statistics."""
    pickles = {path for path in weights if path.lower().endswith((".pt", ".pth", ".ckpt"))}
    others = set(map(_stem, weights - pickles))
    return {p for p in pickles if _stem(p) not in others and not _WHOLE_MODEL.fullmatch(_stem(p))}


def _best_family(files: list[str]) -> str:
    usual = [path for path in files if not _PRECISION.search(path.lower())]
    return min(map(_family, usual or files), key=_RANKS.__getitem__)


def _family(path: str) -> str:
    name = posixpath.basename(path).lower()
    return next((family for family, like in _FAMILIES.items() if re.fullmatch(like, name)), "")


def _stem(path: str) -> str:
    return _SHARD.sub("", posixpath.basename(path).lower()).partition(".")[0]


def _without_copies(files: list[str]) -> list[str]:
    """The choice among the weights of one folder that are of one family."""
    names = {path: _SHARD.sub("", path.lower()) for path in files}
    known, stems = set(names.values()), set(map(_stem, files))

    def is_copy(path: str) -> bool:
        usual = _PRECISION.sub("", names[path])
        is_variant = usual != names[path] and usual in known
        return is_variant or (_stem(path) == "consolidated" and "model" in stems)

    return [path for path in files if not is_copy(path)]


def _check_one_gguf(kept: set[str]) -> None:
    sets = sorted({_SHARD.sub("", p) for p in kept if _family(p) == "gguf" and "mmproj" not in p})
    if len(sets) > 1:
        raise InvalidModel(
            f"has {len(sets)} GGUF models, such as {sets[0]!r} and {sets[1]!r}: "
            "choose one with `include` in the config file"
        )
