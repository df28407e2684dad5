"""Tells a model's format from its file names, and whether all of it is there."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from .contract.errors import InvalidModel

MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit; indexes get the same.
TRITON_FOLDERS = ("warmup", "initial_state")  # They lie beside the versions, and belong to each.

_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip", ".mar")
# In order of precedence, for a folder that holds several.
_BY_SUFFIX = {
    ".onnx": "onnx",
    ".pt2": "torch",
    ".pt": "torch",
    ".pth": "torch",
    ".ckpt": "torch",
    ".safetensors": "safetensors",
    ".gguf": "gguf",
    ".keras": "keras",
    ".h5": "keras",
    ".tflite": "tflite",
    ".plan": "tensorrt",
    ".ubj": "xgboost",
    ".bst": "xgboost",
    ".skops": "skops",
    ".joblib": "sklearn",
    ".pkl": "pickle",
    **dict.fromkeys(_ARCHIVES, "archive"),
}
# A file with one of these gives way to one of the same stem with any of the above.
_LESSER_SUFFIXES = {
    ".ort": "onnx",
    ".xgb": "xgboost",
    ".lgb": "lightgbm",
    ".cbm": "catboost",
    ".cb": "catboost",
    ".pickle": "pickle",
    ".sav": "pickle",
}
_BY_SUFFIX |= _LESSER_SUFFIXES
_SUFFIXES = tuple(_BY_SUFFIX)
_TRANSFORMERS_WEIGHTS = re.compile(r"(model|pytorch_model)\b.*\.(safetensors|bin)(\.index\.json)?")
_NO_WEIGHTS = re.compile(r"\..*|.*\.(json|txt|md|model|jinja)")
_WEIGHT_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.(safetensors|bin|gguf)")
_VARIABLE_SHARD = re.compile(r"variables/variables\.data-\d{5}-of-(\d{5})")


def model_stem(file_name: str) -> str | None:
    """`churn` for `churn.onnx`; None for a file that is no model by itself."""
    for suffix in _BY_SUFFIX:
        if file_name.lower().endswith(suffix):
            return file_name[: -len(suffix)]
    return None


def first_claims(file_names: Collection[str]) -> list[str]:
    """Of the files with one stem, those that the stem alone may mean."""
    return [name for name in file_names if not has_lesser_suffix(name)] or list(file_names)


def has_lesser_suffix(path: str) -> bool:
    return path.lower().endswith(tuple(_LESSER_SUFFIXES))


def is_settings_file(path: str) -> bool:
    return path.lower() in ("modelshelf.yaml", "modelshelf.yml")


def detect(paths: Collection[str]) -> str | None:
    """The format of the model that consists of these relative paths."""
    top = [path for path in paths if "/" not in path and not path.startswith(".")]
    if "MAR-INF/MANIFEST.json" in paths:
        return "torchserve"
    if "config.json" in top and any(map(_TRANSFORMERS_WEIGHTS.fullmatch, top)):
        return "transformers"
    if "saved_model.pb" in top or any(p.startswith("variables/variables.") for p in paths):
        return "savedmodel"
    known = [lower for path in top if (lower := path.lower()).endswith(_SUFFIXES)]
    is_alone = sum(not path.startswith(".") for path in paths) == 1
    for suffix, name in _BY_SUFFIX.items():
        if any(path.endswith(suffix) for path in known) and (name != "archive" or is_alone):
            return name
    if "onnx/model.onnx" in paths:  # as the Hub has it
        return "onnx"
    return "python" if "model.py" in top else None


def weights(paths: Collection[str], format: str) -> list[str]:
    """The files that hold a model of this format."""
    if format == "transformers":
        return list(filter(_TRANSFORMERS_WEIGHTS.fullmatch, paths))
    endings = tuple(suffix for suffix, name in _BY_SUFFIX.items() if name == format)
    endings += ("pytorch_model.bin",) if format == "torch" else ()
    found = [path for path in paths if path.lower().endswith(endings)]
    return [path for path in found if "/" not in path] or found


def is_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def pointer(path: str) -> InvalidModel:
    return InvalidModel(f"{path!r} is a Git LFS pointer, not weights (run `git lfs pull`)")


def check_not_pointer(path: str, start: bytes) -> None:
    if is_pointer(start):
        raise pointer(path)


def missing_file(paths: Collection[str]) -> str | None:
    """A file that the names of the others show must be there too."""
    # Lazily, since a name can claim 99,999 shards.
    return next((path for path in _implied_files(paths) if path not in paths), None)


def _implied_files(paths: Collection[str]) -> Iterator[str]:
    if detect(paths) == "savedmodel":
        yield "saved_model.pb"
        for n in sorted({int(m[1]) for m in map(_VARIABLE_SHARD.fullmatch, paths) if m} or {1}):
            yield from (f"variables/variables.data-{i:05}-of-{n:05}" for i in range(n))
        yield "variables/variables.index"
    for stem, count, end in sorted({m.groups() for m in map(_WEIGHT_SHARD.fullmatch, paths) if m}):
        if end == "bin" and _has_safetensors(paths):
            continue
        # transformers counts shards from 1, and some other writers from 0.
        first = 0 if f"{stem}-00000-of-{count}.{end}" in paths else 1
        yield from (f"{stem}-{first + i:05}-of-{count}.{end}" for i in range(int(count)))
        if (stem, end) == ("model", "safetensors"):
            yield "model.safetensors.index.json"


def indexes(paths: Collection[str]) -> list[str]:
    """The index and settings files, whose contents name the other files that there must be."""
    lacks_weights = "config.json" in paths and all(map(_NO_WEIGHTS.fullmatch, paths))
    return [path for path in paths if _is_index(path, paths)] + ["config.json"] * lacks_weights


def _is_index(path: str, paths: Collection[str]) -> bool:
    if path.endswith(".bin.index.json"):
        return not _has_safetensors(paths)
    return path.endswith(".safetensors.index.json")


def _has_safetensors(paths: Collection[str]) -> bool:
    """Safetensors are loaded in place of .bin weights, so missing .bin files do not matter."""
    return any(path.endswith(".safetensors") for path in paths)


def check_contents(
    folder: Path, paths: Collection[str], only: Collection[str] | None = None
) -> None:
    """Raises InvalidModel if a file's own header shows that the model is cut short."""
    for path in paths if only is None else only:
        if posixpath.basename(path).startswith("."):
            continue
        try:
            if path.endswith(".safetensors"):
                _check_safetensors(folder, path)
            elif _is_index(path, paths):
                _check_index(folder, path, paths)
            elif path == "config.json" and all(map(_NO_WEIGHTS.fullmatch, paths)):
                _check_needs_no_weights(folder / path)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InvalidModel(f"{path!r} is not in the format that its name says") from None


def _check_safetensors(folder: Path, path: str) -> None:
    size = (folder / path).stat().st_size
    with open(folder / path, "rb") as file:
        check_not_pointer(path, file.peek())
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > size:
            raise ValueError(header_size)
        _check_header_size(path, header_size)
        tensors = json.loads(file.read(header_size))
    tensors.pop("__metadata__", None)
    expected = 8 + header_size + max((t["data_offsets"][1] for t in tensors.values()), default=0)
    if size != expected:
        raise InvalidModel(f"{path!r} has {size} bytes, and its header says {expected}")


def _check_header_size(path: str, size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise InvalidModel(f"{path!r} has a header or index of over 100 MB, which is the limit")


def _check_needs_no_weights(config: Path) -> None:
    with open(config, "rb") as file:
        content = file.read(MAX_HEADER_BYTES)
    if b'"architectures"' in content and b'"model_type"' in content:
        raise InvalidModel("'config.json' describes a transformers model, but it has no weights")


def _check_index(folder: Path, path: str, paths: Collection[str]) -> None:
    _check_header_size(path, (folder / path).stat().st_size)
    with open(folder / path, "rb") as file:
        shards = set(json.loads(file.read(MAX_HEADER_BYTES))["weight_map"].values())
    for shard in sorted(shards):
        if posixpath.join(posixpath.dirname(path), shard) not in paths:
            raise InvalidModel(f"{path!r} names {shard!r:.200}, which is missing")
