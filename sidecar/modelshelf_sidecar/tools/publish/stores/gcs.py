"""Google Cloud Storage."""

from functools import partial
from pathlib import Path

from google.api_core.exceptions import PreconditionFailed

from ....contract.locations import BucketLocation
from ....sources.base import File
from ....sources.gcs import GcsBucket, Session
from ....sources.objects import ObjectSource
from .base import PART_BYTES, PATIENT, Count, CountedFile, Store


class GcsStore(GcsBucket, Store):
    source: ObjectSource
    _scope = "read_write"

    def __init__(self, location: BucketLocation) -> None:
        super().__init__(location.bucket, PATIENT)
        self.source = ObjectSource(self, location.key)

    def write_if(self, path: str, content: bytes, expected: File | None) -> bool:
        key = self.source.child(path).path
        generation = int(expected.tag.partition(" ")[0]) if expected else 0

        def put(session: Session) -> bool:
            blob = session.client.bucket(self._name).blob(key)
            try:
                blob.upload_from_string(content, if_generation_match=generation, **session.one_try)
            except PreconditionFailed:
                return False
            return True

        return self.retries.run(partial(self._request, "write", key, put))

    def upload(self, path: str, file: Path, count: Count) -> None:
        key, size = self.source.child(path).path, file.stat().st_size

        def put(session: Session) -> None:
            blob = session.client.bucket(self._name).blob(key, chunk_size=PART_BYTES)
            with CountedFile(file, count) as content:
                blob.upload_from_file(content, size=size, timeout=PATIENT.stall_seconds)

        self._request("write", key, put)
