"""Tells a file's format from its first bytes, for names that are shared or say nothing."""

import re

START_BYTES = 512

_PICKLE = rb"\x80[\x02-\x05]"
_ZIP = rb"PK\x03\x04.{26}"  # The first member's name follows.
_TORCH_MAGIC = rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # of files from before torch 1.6
_SIGNATURES = {
    "torch": _TORCH_MAGIC + rb"|" + _ZIP + rb"[^/]+/(data\.pkl|data/|code/|archive_format|models/)",
    "skops": _ZIP + rb"(schema\.json|[\w-]+\.(np[yz]|bin))",
    "pickle": _PICKLE,
    "xgboost": (
        rb'(\xef\xbb\xbf)?\{\s*"learner"\s*:\s*\{\s*"(?!generic_param)'  # JSON, but no save_config
        rb"|\{(L\0{7}|[iU])\x07learner|binf"
    ),
    "lightgbm": rb"(\xef\xbb\xbf)?tree\r?\nversion=",
    "catboost": rb'CBM1|\{\s*"(ctr_data|features_info|model_info)"\s*:',
    "onnx": rb"\x08[\x03-\x1f][\x12\x3a]|....ORTM",
}
# zlib, gzip, bzip2, xz, lzma and lz4, which are what joblib compresses with.
_COMPRESSED = rb"x[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x5d\0\0|\x04\x22\x4d\x18"
_NAMED_AS_PICKLE = r"model(\.\w+)?|.*\.(joblib|jbl|pkl|pickle|sav|model)(\.\w+)?"
# A dict, or an OrderedDict, is the first thing in the pickle.
_TORCH_DICT = _ZIP + rb"[^/]+/data\.pkl.{0,130}?\x80\x02(\}|ccollections\nOrderedDict)"


def format_of(name: str, start: bytes) -> str | None:
    for format, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return format
    is_pickle = re.match(_COMPRESSED, start) and re.fullmatch(_NAMED_AS_PICKLE, name.lower())
    return "pickle" if is_pickle else None


def is_torch_weights(start: bytes) -> bool:
    return bool(re.match(_TORCH_DICT, start, re.DOTALL))
