"""Azure Blob Storage."""

from functools import partial
from pathlib import Path
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError

from ....contract.locations import BucketLocation
from ....sources.azure.access import Session
from ....sources.azure.container import AzureContainer
from ....sources.base import File
from ....sources.objects import ObjectSource
from .base import PARTS_AT_ONCE, PATIENT, TRIES_OF_A_PART, Count, CountedFile, Store

# The library has one class for these and for other conflicts, such as an immutable container.
_ANOTHER_WAS_FIRST = "BlobAlreadyExists", "ConditionNotMet", "BlobNotFound"


class AzureStore(AzureContainer, Store):
    source: ObjectSource

    def __init__(self, location: BucketLocation) -> None:
        super().__init__(location.bucket, PATIENT)
        self.source = ObjectSource(self, location.key)

    def write_if(self, path: str, content: bytes, expected: File | None) -> bool:
        key = self.source.child(path).path
        condition: dict[str, Any] = {"overwrite": False}
        if expected:
            etag, unchanged = expected.tag.partition(" ")[0], MatchConditions.IfNotModified
            condition = {"overwrite": True, "etag": f'"{etag}"', "match_condition": unchanged}

        def put(session: Session) -> bool:
            try:
                session.client.upload_blob(key, content, **condition)
            except HttpResponseError as error:
                if getattr(error, "error_code", None) not in _ANOTHER_WAS_FIRST:
                    raise
                return False
            return True

        return self.retries.run(partial(self._request, "write", key, put))

    def upload(self, path: str, file: Path, count: Count) -> None:
        key = self.source.child(path).path

        def put(session: Session) -> None:
            with CountedFile(file, count) as content:
                session.client.upload_blob(
                    key,
                    content,
                    overwrite=True,
                    max_concurrency=PARTS_AT_ONCE,
                    retry_total=TRIES_OF_A_PART - 1,
                )

        self._request("write", key, put)
