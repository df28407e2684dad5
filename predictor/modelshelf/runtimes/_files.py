"""Finds a model's format and its weights, before any library is imported to read them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from modelshelf_sidecar import formats
from modelshelf_sidecar.contract.errors import InvalidModel


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    format: str
    weights: list[Path]

    def __str__(self) -> str:
        return str(self.weights[0] if len(self.weights) == 1 else self.path)

    def one(self) -> Path:
        chosen = [file for file in self.weights if file.stem == "model"] or self.weights
        if len(chosen) > 1:
            raise InvalidModel(
                f"{self.path} has {' and '.join(file.name for file in chosen[:5])}: name one of "
                "them `model`, or choose in a loader with runtimes.load(path / FILE)"
            )
        return chosen[0]


def find(path: Path, weights_only: bool = False) -> ModelFiles:
    """With `weights_only`, the caller has the torch module, so only its weights are looked for."""
    if not path.exists():
        raise InvalidModel(f"there is nothing at {path}: check the path")
    folder = path if path.is_dir() else path.parent
    # The Hub keeps a model's ONNX export in a folder of its own.
    patterns = "[!.]*", "onnx/[!.]*", "MAR-INF/MANIFEST.json"
    found = (
        [file for pattern in patterns for file in path.glob(pattern)] if path.is_dir() else [path]
    )
    files = {str(file.relative_to(folder)): file for file in sorted(found) if file.is_file()}
    format = formats.detect(files)
    if weights_only:
        format = "safetensors" if formats.weights(files, "safetensors") else "torch"
    weights = formats.weights(files, format) if format else []
    if format is None and (weights := [name for name in files if _is_xgboost_json(files[name])]):
        format = "xgboost"
    for name in weights or files:
        _check_whole(files[name])
    if format is None or (weights_only and not weights):
        raise InvalidModel(
            f"the files in {path} ({', '.join(list(files)[:5]) or 'none'}) are of no known "
            f"format{' for a torch module' if weights_only else ''}: give a loader= that opens them"
        )
    return ModelFiles(path, format, [files[name] for name in weights])


def _start_of(file: Path) -> bytes:
    with open(file, "rb") as opened:
        return opened.read(64)


def _is_xgboost_json(file: Path) -> bool:
    return b"".join(_start_of(file).split()).startswith(b'{"learner"')


def _check_whole(file: Path) -> None:
    start = _start_of(file)
    formats.check_not_pointer(file.name, start)
    if start.startswith(b"PK\3\4") and not zipfile.is_zipfile(file):
        raise InvalidModel(f"{file} is cut short: upload it again")
