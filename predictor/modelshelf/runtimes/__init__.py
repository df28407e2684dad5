"""Turns a model's files into something to call. Each runtime is imported when first needed."""

from pathlib import Path
from typing import Any

from modelshelf_sidecar import formats
from modelshelf_sidecar.contract.errors import InvalidModel

__all__: list[str] = []


def _load(path: Path, trust_code: bool) -> Any:
    found = formats.detect(_file_names(path))
    if found != "transformers":
        what = f"there is no built-in runtime for {found}" if found else "its format is not known"
        raise InvalidModel(f"{what}: give the Predictor a loader= that opens it")
    try:
        from . import _transformers
    except ModuleNotFoundError as missing:
        raise InvalidModel(
            f"a transformers model needs {missing.name}: pip install 'modelshelf[transformers]'"
        ) from None
    return _transformers.load(path, trust_code)


def _file_names(path: Path) -> list[str]:
    return [file.name for file in path.iterdir()] if path.is_dir() else [path.name]
