"""S3, and the stores that speak its protocol."""

from functools import partial
from pathlib import Path
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError

from ....contract.errors import UpstreamError
from ....contract.locations import BucketLocation
from ....sources.base import File
from ....sources.objects import ObjectSource
from ....sources.retry import Interrupted
from ....sources.s3.access import S3Session
from ....sources.s3.bucket import S3Bucket
from .base import PART_BYTES, PARTS_AT_ONCE, PATIENT, TRIES_OF_A_PART, Count, Store

_TRANSFER = TransferConfig(
    PART_BYTES, PARTS_AT_ONCE, PART_BYTES, preferred_transfer_client="classic"
)


class S3Store(S3Bucket, Store):
    source: ObjectSource

    def __init__(self, location: BucketLocation) -> None:
        super().__init__(location.bucket, location.endpoint, PATIENT)
        self.source = ObjectSource(self, location.key)
        self._uploads: S3Session | None = None

    def write_if(self, path: str, content: bytes, expected: File | None) -> bool:
        key = self.source.child(path).path
        condition: Any = {"IfMatch": f'"{expected.tag}"'} if expected else {"IfNoneMatch": "*"}

        def put(access: S3Session) -> bool:
            try:
                access.client.put_object(Bucket=self._name, Key=key, Body=content, **condition)
            except ClientError as error:
                code = error.response.get("Error", {}).get("Code")
                if code == "ConditionalRequestConflict":  # Another write of that key is under way.
                    raise Interrupted(f"others keep writing {self.address(key)}: wait") from None
                if code == "NotImplemented":
                    raise self._without_conditions() from None
                if code not in ("PreconditionFailed", "NoSuchKey"):
                    raise
                return False
            return True

        return self.retries.run(partial(self._request, "write", key, put))

    def upload(self, path: str, file: Path, count: Count) -> None:
        key = self.source.child(path).path
        with self._explained("write", key):
            with self._connecting:  # Its own client repeats a part, so one fault costs no more.
                self._uploads = self._uploads or self._connect(TRIES_OF_A_PART)
            with create_transfer_manager(self._uploads.client, _TRANSFER) as transfers:
                progress = [ProgressCallbackInvoker(count)]
                transfers.upload(str(file), self._name, key, subscribers=progress).result()

    def check_conditions(self, path: str, content: bytes, is_ours: bool) -> None:
        """Many stores of this protocol accept the headers, and then write in any case."""
        another = File(path, 0, "0" * 32)
        if self.write_if(path, content, None) or self.write_if(path, content, another):
            if is_ours:
                place: Any = {"Bucket": self._name, "Key": (key := self.source.child(path).path)}
                self._request("write", key, lambda a: a.client.delete_object(**place))
            raise self._without_conditions()

    def _without_conditions(self) -> UpstreamError:
        return UpstreamError(
            f"{self.described} has no conditional writes (If-None-Match and If-Match), so two "
            "publishers could take one number: upgrade the store, or upload versions by hand"
        )
