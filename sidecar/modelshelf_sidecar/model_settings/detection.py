"""Finds a model's format and its file, where no settings name them."""

import posixpath
import re

from .. import formats
from ..contract.errors import InvalidModel
from . import adapter, content
from .files import ModelFiles
from .record import NeedsSetup

FOLDER_FORMATS = (
    "peft",
    "transformers",
    "sentence-transformers",
    "savedmodel",
    "torchserve",
    "mlflow",
)
PICKLES = ("sklearn", "pickle")

# People save these under each other's names, so the content has the last word.
_TABLES = (*PICKLES, "skops", "xgboost", "lightgbm", "catboost")
_TRITON_FOLDERS = ("model.onnx", "model.savedmodel")
_NO_MODEL = re.compile(
    r".*\.(py|ipynb|md|rst|html|log|csv|parquet|ya?ml|pbtxt|png|jpe?g|pdf)", re.I
)
_NAMED_AS_MODEL = re.compile("model|pipe|clf|classif|regress|estimat", re.IGNORECASE)
_MAX_FILES_READ = 50


def detect(files: ModelFiles, format: str | None, file: str | None) -> tuple[str | None, str]:
    """Fills in whichever of the two is None. The format stays None if it is unknown."""
    if file is None:
        file = next(filter(files.has_folder, _TRITON_FOLDERS), "")
        file = "" if formats.detect(files.paths) not in (None, "python") else file
    if file not in files.paths:
        format, name = _in_folder(files.inside(file), format)
        file = posixpath.join(file, name).removesuffix("/")
    if file in files.paths and format in FOLDER_FORMATS:
        return format, posixpath.dirname(file)
    if file in files.paths and (format := format or _by_name(file)) in (None, *_TABLES):
        by_content = _by_content(files, file)
        format = (
            format if by_content in (None, "pickle") and format in PICKLES else by_content or format
        )
    return format, file


def torch_weights(files: ModelFiles, file: str | None) -> tuple[str | None, str]:
    """For a caller who has the torch module, and so wants nothing but its weights."""
    paths = [file] if file else files.paths
    format = "safetensors" if formats.weights(paths, "safetensors") else "torch"
    found = [file] if file else _nearest_weights(files, format)
    return (format, _only(found)) if found else (None, "")


def _in_folder(files: ModelFiles, format: str | None) -> tuple[str | None, str]:
    if (by_name := format or _folder_format(files)) in FOLDER_FORMATS:
        return by_name, ""
    if not format and by_name in PICKLES and (own := _model_beside_helpers(files, by_name)):
        return _kind_of(files, own), own
    if by_name and (named := _nearest_weights(files, by_name)):
        return by_name, _only(named)
    unread = sorted(files.top, key=lambda name: "model" not in name.lower())
    unread = [name for name in unread if not _NO_MODEL.fullmatch(name)][:_MAX_FILES_READ]
    found = {name: kind for name in unread if (kind := _kind_of(files, name))}
    # A pickle beside a library's own file is more likely an encoder or a list of columns.
    found = {name: kind for name, kind in found.items() if kind != "pickle" or format} or found
    if format:
        found = {name: kind for name, kind in found.items() if _may_be(kind, format)}
        if not found and len(unread) != 1:
            raise InvalidModel(
                f"none of its files ({', '.join(files.top[:8])}) is a model in the {format} "
                "format: name the one that is with `file` in modelshelf.yaml"
            )
        return format, _only(list(found) or unread)
    return (found[name := _only(list(found))], name) if found else (by_name, "")


def _model_beside_helpers(files: ModelFiles, pickle_format: str) -> str | None:
    """`model.txt`, if the pickles beside it have names like `encoder.pkl`."""
    if any(map(_NAMED_AS_MODEL.search, _nearest_weights(files, pickle_format))):
        return None
    named = (name for name in files.top if name.partition(".")[0] in ("model", "xgboost-model"))
    return next((name for name in named if _kind_of(files, name) in _TABLES), None)


def _folder_format(files: ModelFiles) -> str | None:
    by_name = formats.detect([path for path in files.paths if not formats.has_lesser_suffix(path)])
    has_torch_weights = any(path.endswith((".safetensors", ".bin")) for path in files.paths)
    if adapter.is_adapter(files):
        return "peft"
    if "modules.json" in files.paths and has_torch_weights:
        return "sentence-transformers"
    return by_name


def _nearest_weights(files: ModelFiles, format: str) -> list[str]:
    # The Hub keeps a model's ONNX export in a folder of its own.
    exported = (path for path in files.paths if posixpath.dirname(path) == "onnx")
    return sorted(formats.first_claims(formats.weights([*files.top, *exported], format)))


def _only(paths: list[str]) -> str:
    """The model among files of one format. Of shards it is the first."""
    if all("-of-" in path for path in paths):
        return paths[0]
    chosen = [path for path in paths if posixpath.basename(path).rsplit(".", 1)[0] == "model"]
    if len(chosen := chosen or paths) > 1:
        raise NeedsSetup(
            f"it has {' and '.join(chosen[:5])}: name one of them `model`, "
            "or choose it with `file` in modelshelf.yaml"
        )
    return chosen[0]


def _may_be(by_content: str, format: str) -> bool:
    return by_content == format or (format in _TABLES and by_content in ("pickle", "skops"))


def _kind_of(files: ModelFiles, name: str) -> str | None:
    return _by_content(files, name) or (_by_name(name) if formats.has_lesser_suffix(name) else None)


def _by_name(path: str) -> str | None:
    return formats.detect([posixpath.basename(path)])


def _by_content(files: ModelFiles, path: str) -> str | None:
    formats.check_not_pointer(path, start := files.read_start(path, content.START_BYTES))
    return content.format_of(posixpath.basename(path), start)
