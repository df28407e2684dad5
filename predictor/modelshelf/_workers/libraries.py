"""The libraries that are imported before a worker is forked, so that workers share their pages."""

import hashlib
import sys
from pathlib import Path

import modelshelf_sidecar

# A fork is safe after these have been imported. TensorFlow is not among them.
SHARED = frozenset(
    {"numpy", "scipy", "pandas", "joblib", "sklearn", "skops", "xgboost", "lightgbm", "catboost"}
    | {"onnxruntime", "torch", "safetensors", "transformers", "sentence_transformers", "peft"}
)

# These variables size the libraries' own thread pools.
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)


def imported() -> list[str]:
    """The modules of the `SHARED` libraries that this process has imported."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in SHARED]


def own_build() -> str:
    """A digest of modelshelf's code. Messages are private, so both sides need the same."""
    digest = hashlib.sha256()
    for package in Path(__file__).parents[1], Path(modelshelf_sidecar.__file__).parent:
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
