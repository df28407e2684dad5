"""config.json and modules.json, as transformers and sentence-transformers save them."""

import posixpath
import re
from typing import Any

from .. import formats
from ..contract.errors import InvalidModel
from .files import ModelFiles
from .record import Given, NeedsSetup

EMBEDDING, RANKING = "sentence-similarity", "text-ranking"  # the Hub's names for those tasks

_OWN_CONFIG = "config_sentence_transformers.json"
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}
_MODULE_CONFIG = re.compile(r"(.*/)?sentence_[\w-]+_config\.json")
# They go to from_pretrained as they are, where they can name other files and turn its checks off.
_LOADING_KEYS = re.compile(r"tokenizer_name_or_path|(model|tokenizer|processor|config)_(kw)?args")


def read(files: ModelFiles, format: str, task: str | None, is_detected: bool) -> Given:
    """`is_detected` says that no settings have named the format."""
    config = _mapping(files, "config.json")
    modules = _modules(files) if "modules.json" in files.paths else []
    saved_as = _mapping(files, _OWN_CONFIG).get("model_type")
    is_ranker = saved_as == "CrossEncoder" or _is_older_cross_encoder(config, modules)
    if is_detected and (task or is_ranker):
        is_theirs = task in (None, EMBEDDING, RANKING)
        format = "sentence-transformers" if is_theirs else "transformers"
    if format == "transformers":
        folders, needs_trust = [""], []
    else:
        if saved_as not in (None, "SentenceTransformer", "CrossEncoder"):
            raise NeedsSetup(f"there is no built-in runtime for a {saved_as}: give a loader=")
        task = task or (RANKING if is_ranker else EMBEDDING)
        folders = ["", *(files.find(m["path"], "modules.json") for m in modules if _has(files, m))]
        needs_trust = [f"its module {m['type']}" for m in modules if not _is_built_in(m["type"])]
        needs_trust += _loading_arguments(files)
    if any(_has_only_pickled_weights(files.inside(folder)) for folder in folders):
        needs_trust.append("the pickle of its weights")
    runs_code = next(iter(needs_trust), None)
    return {"format": format, "task": task, "config": config, "runs_code": runs_code}


def _mapping(files: ModelFiles, path: str) -> dict[str, Any]:
    if not isinstance(content := files.json(path) if path in files.paths else {}, dict):
        raise InvalidModel(f"its {path} holds no settings: save the model again")
    return content


def _modules(files: ModelFiles) -> list[dict[str, str]]:
    try:
        listed = [{"path": m["path"], "type": m["type"]} for m in files.json("modules.json")]
        outside = [m for m in listed if posixpath.normpath(m["path"]).startswith(("..", "/"))]
    except (LookupError, TypeError):
        raise InvalidModel("its modules.json is no list of modules: save it again") from None
    if outside:
        raise InvalidModel("its modules.json names a folder outside the model: save it again")
    return listed


def _loading_arguments(files: ModelFiles) -> list[str]:
    return [
        f"the {key} in its {path}"
        for path in filter(_MODULE_CONFIG.fullmatch, sorted(files.paths))
        for key, value in _mapping(files, path).items()
        if value and _LOADING_KEYS.fullmatch(key)
    ]


def _has(files: ModelFiles, module: dict[str, str]) -> bool:
    """A module without settings has an empty folder, which a bucket cannot hold."""
    return files.has_folder(module["path"])


def _is_built_in(kind: object) -> bool:
    return str(kind).startswith("sentence_transformers.")


def _is_older_cross_encoder(config: dict[str, Any], modules: list[dict[str, str]]) -> bool:
    return not modules and not _CROSS_ENCODER_KEYS.isdisjoint(config)


def _has_only_pickled_weights(files: ModelFiles) -> bool:
    weights = formats.weights(files.top, "transformers")
    return bool(weights) and not any(".safetensors" in name for name in weights)
