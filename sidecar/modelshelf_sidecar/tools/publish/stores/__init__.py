"""The places that can be published to."""

from ....contract.errors import BadRequest
from ....contract.locations import BucketLocation, LocalLocation, Location
from ....sources import needing_extra
from .base import Store
from .local import LocalStore


def open_store(location: Location, ready_file: str | None) -> Store:
    store = _open(location)
    store.ready_file = ready_file
    return store


def _open(location: Location) -> Store:
    if isinstance(location, LocalLocation):
        return LocalStore(location.path)
    if not isinstance(location, BucketLocation):
        raise BadRequest(
            f"{location} is only read from: give a model's folder on this machine, "
            "or at s3://, gs:// or az://"
        )
    if location.scheme == "s3":
        from .s3 import S3Store

        return S3Store(location)
    with needing_extra(location.scheme):
        if location.scheme == "gs":
            from .gcs import GcsStore

            return GcsStore(location)
        from .azure import AzureStore

        return AzureStore(location)
