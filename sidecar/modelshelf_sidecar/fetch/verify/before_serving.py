"""The checks that a revision passes before it may serve."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...base.tasks import Threads, for_each
from ...catalog.revision import Revision
from ...checksums import declared
from ...contract.errors import ChecksumMismatch, InvalidModel
from ...sources.base import RemoteSource
from ...store.record import Passed, Record, StoredFile
from .files import InDoubt, Inspector, StoreDown

_FILES_AT_ONCE = 8


class Gate:
    def __init__(self, blobs: Path, inspector: Inspector) -> None:
        self._blobs, self._inspector = blobs, inspector
        # Its own, and many, so that nothing waits behind the hashing of a large file.
        self._threads = Threads(512, "check")

    async def check_declared(
        self,
        revision: Revision,
        locate: Callable[[str], Path],
        find: Callable[[declared.Contents], list[declared.Claim]] = declared.claims,
    ) -> list[declared.Claim]:
        """Against the user's own checksums. Returns those that there are."""
        if not declared.origins(revision.paths, revision.entry):
            return []
        contents = declared.Contents(revision.paths, revision.entry, locate, revision.left_out)

        async def check(claim: declared.Claim) -> None:
            await self._threads.run(partial(declared.check, claim, contents))

        try:
            claims = await self._threads.run(partial(find, contents))
            await for_each(claims, check, _FILES_AT_ONCE)
        except InvalidModel as error:
            raise type(error)(f"in {revision.root}, {error}") from None
        return claims

    async def check_against_store(self, root: RemoteSource, record: Record) -> list[Passed]:
        passed: list[Passed] = []
        is_down = False

        async def check(file: StoredFile) -> None:
            nonlocal is_down
            if not file.blob or is_down:
                return
            read = partial(self._inspector.digest, self._blobs / file.blob, file, root)
            try:
                digest = await self._threads.run(read)
            except InDoubt:
                raise
            except StoreDown:  # The audit takes it up when the store is back.
                is_down = True
            except ChecksumMismatch as cause:
                raise ChecksumMismatch(
                    f"in {root}, {file.path!r} {cause}: upload it again; if it is sound there, "
                    "check the network and any proxy, and run `modelshelf verify`"
                ) from None
            else:
                if digest.against and digest.algorithm:
                    passed.append(Passed(digest.against, digest.algorithm, file.path))

        await for_each(record.files, check, _FILES_AT_ONCE)
        return passed

    async def check_packed(
        self, revision: Revision, record: Record, locate: Callable[[str], Path]
    ) -> list[Passed]:
        """All that can be checked of an archive, which is not kept for later."""
        claims = await self.check_declared(revision, locate, declared.claims_at_hand)
        passed = [Passed(claim.origin, claim.method.algorithm, claim.path) for claim in claims]
        if isinstance(revision.root, RemoteSource):
            passed += await self.check_against_store(revision.root, record)
        return passed
