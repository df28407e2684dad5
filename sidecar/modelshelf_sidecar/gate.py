"""The checks that a revision passes before it may serve."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from .checksums import declared
from .contract.errors import ChecksumMismatch, InvalidModel
from .inspector import InDoubt, Inspector, StoreDown
from .revision import Revision
from .sources.base import RemoteSource
from .store.record import Record
from .tasks import Threads, for_each

_FILES_AT_ONCE = 8


class Gate:
    def __init__(self, blobs: Path, inspector: Inspector) -> None:
        self._blobs, self._inspector = blobs, inspector
        # Its own, and many, so that nothing waits behind the hashing of a large file.
        self._threads = Threads(512, "check")

    async def check_declared(
        self, revision: Revision, locate: Callable[[str], Path]
    ) -> list[declared.Claim]:
        """Against the user's own checksums. Returns those that there are."""
        if not declared.origins(revision.paths, revision.entry):
            return []
        contents = declared.Contents(revision.paths, revision.entry, locate, revision.left_out)

        async def check(claim: declared.Claim) -> None:
            await self._threads.run(partial(declared.check, claim, contents))

        try:
            claims = await self._threads.run(partial(declared.claims, contents))
            await for_each(claims, check, _FILES_AT_ONCE)
        except InvalidModel as error:
            raise type(error)(f"in {revision.root}, {error}") from None
        return claims

    async def check_against_store(self, root: RemoteSource, record: Record) -> None:
        """For a fetch that no caller waits for, or that has come out wrong before."""

        def check() -> None:
            for file in record.files:
                try:
                    if file.blob:
                        self._inspector.digest(self._blobs / file.blob, file, root)
                except InDoubt:
                    raise
                except StoreDown:  # The audit takes it up when the store is back.
                    return
                except ChecksumMismatch as cause:
                    raise ChecksumMismatch(
                        f"in {root}, {file.path!r} {cause}: upload it again; if it is sound there, "
                        "check the network and any proxy, and run `modelshelf verify`"
                    ) from None

        await self._threads.run(check)
