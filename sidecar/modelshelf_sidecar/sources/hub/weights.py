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
    "gguf": r".*\.gguf",
    "tensorflow": r".*\.(h5|keras)(\.index\.json)?",
    "flax": r".*\.msgpack(\.index\.json)?",
    "others": r".*\.(tflite|ot|mlmodel|nemo)|openvino.*\.(bin|xml)|ggml.*\.bin",
}
_RANKS = {family: rank for rank, family in enumerate(_FAMILIES)}
_FOR_TORCH = {"safetensors", "torch"}
_TRAINING = re.compile(
    r"(.*/)?((optimizer|scheduler|scaler|rng_state\w*)\.(pt|pth|bin)|training_args\.bin)"
    r"|(checkpoint-\d+|last-checkpoint|runs)/.*"
)
_EXPORTS = re.compile(r"(original|metal|coreml|.*\.mlpackage)/.*")
_SHARD = re.compile(r"-\d+-of-\d+")
_PRECISION = re.compile(
    r"[._-](fp\d+|bf16|u?int\d|q\d(f16)?|qu?int8\w*|quantized|bnb4|o[1-4]|non_ema|ema)(?=\.)"
)
_WHOLE_MODEL = re.compile(r"model|pytorch_model|consolidated|checkpoint|weights")


def one_set(paths: list[str]) -> list[str]:
    """And all the files that are not weights."""
    paths = [path for path in paths if not _TRAINING.fullmatch(path)]
    if any(_family(path) and not _EXPORTS.fullmatch(path) for path in paths):
        paths = [path for path in paths if not _EXPORTS.fullmatch(path)]
    folders: defaultdict[str, list[str]] = defaultdict(list)
    for path in filter(_family, paths):
        folders[posixpath.dirname(path)].append(path)
    best = {
        folder: min(map(_family, files), key=_RANKS.__getitem__)
        for folder, files in folders.items()
    }
    if "model_index.json" in paths and len(best) > 1:
        best.pop("", None)  # A diffusers pipeline has its parts in folders, and copies beside them.
    first = min(best.values(), key=_RANKS.__getitem__, default="")
    wanted = _FOR_TORCH if first in _FOR_TORCH else {first}
    kept = {
        path
        for folder, family in best.items()
        if family in wanted
        for path in _without_copies(folders[folder], family)
    }
    _check_one_gguf(kept)
    emptied = tuple(f"{f}/" for f, files in folders.items() if f and kept.isdisjoint(files))
    return [p for p in paths if p in kept or not (_family(p) or p.startswith(emptied))]


def _family(path: str) -> str:
    name = posixpath.basename(path).lower()
    return next((family for family, like in _FAMILIES.items() if re.fullmatch(like, name)), "")


def _stem(path: str) -> str:
    return _SHARD.sub("", posixpath.basename(path).lower()).partition(".")[0]


def _without_copies(files: list[str], family: str) -> list[str]:
    """Of one folder."""
    own = [path for path in files if _family(path) == family]
    names = {_SHARD.sub("", path.lower()) for path in own}
    stems = set(map(_stem, own))

    def is_copy(path: str) -> bool:
        name, stem = _SHARD.sub("", path.lower()), _stem(path)
        if _family(path) != family:  # A small .pt beside safetensors is most often an extra head.
            is_extra = _family(path) == "torch" and ".bin" not in name
            return not is_extra or stem in stems or bool(_WHOLE_MODEL.fullmatch(stem))
        usual = _PRECISION.sub("", name)
        return (usual != name and usual in names) or (stem == "consolidated" and "model" in stems)

    return [path for path in files if not is_copy(path)]


def _check_one_gguf(kept: set[str]) -> None:
    sets = sorted({_SHARD.sub("", p) for p in kept if _family(p) == "gguf" and "mmproj" not in p})
    if len(sets) > 1:
        raise InvalidModel(
            f"has {len(sets)} GGUF models, such as {sets[0]!r} and {sets[1]!r}: "
            "choose one with `include` in the config file"
        )
