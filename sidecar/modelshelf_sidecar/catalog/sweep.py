"""One listing of a whole repository, split up by model. It blocks."""

from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from .. import formats
from ..sources.base import File, RemoteSource, Source

_FILES_A_REQUEST = 1000
_LOCAL_FILES_A_POLL = 40  # Walking so many takes about as long as polling one local model.


class Swept(NamedTuple):
    """What a sweep has seen of one model."""

    files: list[File]  # relative to the folder that the model lies in
    may_be_cut: bool  # The listing ended with it, so one that ended too soon would lack some.

    @property
    def fingerprint(self) -> int:
        return hash(tuple(self.files))


def sweep(
    repository: Source, depth: int, names: Collection[str], most_requests: int
) -> dict[str, Swept] | None:
    """None if it would take more requests. A model that is missing may have been skipped."""
    is_remote = isinstance(repository, RemoteSource)
    limit = most_requests * (_FILES_A_REQUEST if is_remote else _LOCAL_FILES_A_POLL)
    files: defaultdict[str, list[File]] = defaultdict(list)
    count, last = 0, list[str]()
    for count, file in enumerate(islice(repository.overview(), limit), 1):  # noqa: B007
        parts = file.path.split("/", depth)
        last = ["/".join(parts[:depth])]
        if len(parts) == depth and (stem := formats.model_stem(parts[-1])):
            last.append("/".join([*parts[:-1], stem]))
        for name in last:
            if name in names:
                files[name].append(file._replace(path="/".join(parts[depth - 1 :])))
    if count == limit:
        return None
    return {name: Swept(own, repository.lists_flat and name in last) for name, own in files.items()}
