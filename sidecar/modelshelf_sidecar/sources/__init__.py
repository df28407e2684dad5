"""Places where models live."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from ..contract.errors import BadRequest
from ..contract.locations import (
    BucketLocation,
    HubLocation,
    LocalLocation,
    Location,
    RegistryLocation,
    WebLocation,
)
from .base import Source
from .bucket import Bucket
from .hub.source import HubSource
from .local import LocalSource
from .mlflow.registry import Registry
from .mlflow.source import RegistrySource
from .objects import ObjectSource
from .retry import USUAL_RETRIES, Retries
from .url import UrlSource


def open_source(location: Location, retries: Retries = USUAL_RETRIES) -> Source:
    """Makes no request, and looks for no credentials."""
    match location:
        case LocalLocation():
            return LocalSource(location.path)
        case BucketLocation():
            bucket = _bucket(location.scheme, location.bucket, location.endpoint, retries)
            return ObjectSource(bucket, location.key)
        case HubLocation():
            return HubSource(location, retries)
        case WebLocation():
            return UrlSource(location, retries)
        case RegistryLocation():
            return RegistrySource(_registry(retries), location.follows, location.name)


@cache
def _registry(retries: Retries) -> Registry:
    return Registry(retries, partial(open_source, retries=retries))


@cache
def _bucket(scheme: str, name: str, endpoint: str | None, retries: Retries) -> Bucket:
    # Imported late, so that a sidecar loads only the libraries of the clouds that it uses.
    if scheme == "s3":
        from .s3.bucket import S3Bucket

        return S3Bucket(name, endpoint, retries)
    with needing_extra(scheme):
        if scheme == "gs":
            from .gcs import GcsBucket

            return GcsBucket(name, retries)
        from .azure.container import AzureContainer

        return AzureContainer(name, retries, endpoint)


@contextmanager
def needing_extra(scheme: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        extra = "gcs" if scheme == "gs" else "azure"
        raise BadRequest(
            f"{scheme}:// needs the extra `{extra}`: pip install 'modelshelf[{extra}]'"
        ) from None
