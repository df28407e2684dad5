"""Turns a model's files into something to call."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._sidecar.encoding import check_encodable
from ._options import inherited

__all__ = ["load"]


def load(
    path: str | os.PathLike[str],
    module: Any = None,
    method: str | None = None,
    *,
    device: str | None = None,
    trust_code: bool | None = None,
) -> Any:
    """What a Predictor would have loaded from this folder or file, for a `loader=` to wrap.

    `module` is the torch module, or a function that makes it, for a file of weights alone.
    `method` is the one to call, such as "predict_proba". In a loader, `device` and `trust_code`
    default to its predictor's.
    """
    from ._opening import open_model  # Imported late, as `import modelshelf` should not pay for it.

    given = {"device": device, "trust_code": trust_code}
    overrides: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    options = replace(inherited.get(), module=module, method=method, **overrides)
    check_encodable(path)
    model = open_model(Path(path), options)
    if options.opened is not None:
        options.opened[model] = Path(path).resolve()
    return model._exposed
