"""What a snapshot's files were checked against, for its status. It blocks."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from ..checksums import declared
from ..contract.wire import Checked
from ..fetch.verify.snapshots import contents_of
from ..store.digests import read_digests
from ..store.record import read_record
from ..store.snapshot import Snapshot


def checked(snapshot: Snapshot) -> list[Checked]:
    if snapshot.damaged:
        return []
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    try:
        for against, algorithm, path in dict.fromkeys(_checks(snapshot)):
            groups[against, algorithm].append(path)
    except (OSError, msgspec.DecodeError):  # It has just been evicted.
        return []
    return [
        {"against": against, "algorithm": algorithm, "files": files}
        for (against, algorithm), files in groups.items()
    ]


def _checks(snapshot: Snapshot) -> Iterator[tuple[str, str, str]]:
    claims, folder = list(snapshot.claims), snapshot.folder
    record = read_record(folder) if folder else None
    if folder and record and record.has_digests:  # It would not be here had one of them failed.
        claims = declared.claims_at_hand(contents_of(folder, record))
    yield from ((claim.origin, claim.method.algorithm, claim.path) for claim in claims)
    if record and record.unpacked:
        yield from ((c.against, c.algorithm, c.path) for c in record.unpacked.checks)
    if folder and record and (digests := read_digests(folder, len(record.files))):
        for file, digest in zip(record.files, digests, strict=True):
            if digest.against and digest.algorithm:
                yield digest.against, digest.algorithm, file.path
