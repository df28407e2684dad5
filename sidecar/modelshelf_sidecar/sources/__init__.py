"""Places where models live."""

from functools import cache

from ..contract.locations import LocalLocation, Location
from .base import RemoteSource, Source
from .local import LocalSource


def open_source(location: Location) -> Source:
    """Makes no request, and looks for no credentials."""
    if isinstance(location, LocalLocation):
        return LocalSource(location.path)
    bucket = _bucket_root(location.bucket, location.endpoint)
    return bucket.child(location.key)


@cache
def _bucket_root(name: str, endpoint: str | None) -> RemoteSource:
    # Imported late, so that a sidecar with only local models never loads boto.
    from .s3 import S3Source
    from .s3_bucket import Bucket

    return S3Source(Bucket(name, endpoint), "")
