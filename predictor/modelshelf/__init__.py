"""A model cache: thousands of models in a bucket, served from a disk that holds some.

The names in `__all__` are the public interface, and all else is private.
"""

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    CacheFull,
    ChecksumMismatch,
    Forbidden,
    InvalidModel,
    ModelInUse,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    ModelTooLarge,
    ServerUnavailable,
    SidecarUnavailable,
    UpstreamError,
)

from . import runtimes
from ._publishing import promote, publish, rollback
from ._sidecar.lease import Lease
from .client import AsyncClient, Client
from .predictor import Prediction, Predictor

__all__ = [
    "AsyncClient",
    "BadRequest",
    "CacheFull",
    "ChecksumMismatch",
    "Client",
    "Forbidden",
    "InvalidModel",
    "Lease",
    "ModelInUse",
    "ModelNotFound",
    "ModelNotReady",
    "ModelShelfError",
    "ModelTooLarge",
    "Prediction",
    "Predictor",
    "ServerUnavailable",
    "SidecarUnavailable",
    "UpstreamError",
    "promote",
    "publish",
    "rollback",
    "runtimes",
]
