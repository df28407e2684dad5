"""The checks of a revision's files during its fetch, before there is a snapshot."""

from collections.abc import Callable
from pathlib import Path

from ...base import threads
from ...base.tasks import for_each
from ...catalog.revision import Revision
from ...checksums import declared
from ...contract.errors import ChecksumMismatch, InvalidModel
from ...sources.base import RemoteSource
from ...store.record import Passed, StoredFile
from ..plan import FetchPlan
from .store import FileDigests, StoreCheck

_FILES_AT_ONCE = 8


async def verify_declared(
    revision: Revision,
    locate: Callable[[str], Path],
    find: Callable[[declared.Contents], list[declared.Claim]] = declared.claims,
) -> list[declared.Claim]:
    """Against the user's own checksums, such as SHA256SUMS. Returns those that there are."""
    if not declared.origins(revision.paths, revision.entry):
        return []
    contents = declared.Contents(revision.paths, revision.entry, locate, revision.left_out)

    async def check(claim: declared.Claim) -> None:
        await threads.VERIFY_NOW.run(declared.check, claim, contents)

    try:
        claims = await threads.VERIFY_NOW.run(find, contents)
        await for_each(claims, check, _FILES_AT_ONCE)
    except InvalidModel as error:
        raise type(error)(f"in {revision.root}, {error}") from None
    return claims


async def verify_against_store(plan: FetchPlan, digests: FileDigests) -> list[Passed]:
    """Against the store's checksums. Returns the checks that were passed."""
    if not isinstance(root := plan.revision.root, RemoteSource):
        return []
    store, locate, passed = StoreCheck(root, strict=True), plan.locator(), []

    async def check(file: StoredFile) -> None:
        try:
            digest = await threads.VERIFY_NOW.run(digests.of, locate(file.path), file, store)
        except ChecksumMismatch as cause:
            plan.blobs.mark_corrupt(str(file.blob))  # The next try must not share it again.
            raise ChecksumMismatch(
                f"in {root}, {file.path!r} {cause}: upload it again; if it is sound there, "
                "check the network and any proxy, and run `modelshelf verify`"
            ) from None
        if digest.against and digest.algorithm:
            passed.append(Passed(digest.against, digest.algorithm, file.path))

    await for_each((file for file in plan.record.files if file.blob), check, _FILES_AT_ONCE)
    return passed


async def verify_archive(
    plan: FetchPlan, locate: Callable[[str], Path], digests: FileDigests
) -> list[Passed]:
    """All that can be checked of an archive. It is not kept, so it cannot be checked later."""
    claims = await verify_declared(plan.revision, locate, declared.claims_at_hand)
    passed = [Passed(claim.origin, claim.method.algorithm, claim.path) for claim in claims]
    return passed + await verify_against_store(plan, digests)
