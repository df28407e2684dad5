"""The leases that one loaded model needs: its own, and those of an ensemble's steps."""

import copy
from collections.abc import Iterator

from modelshelf_sidecar.contract.names import Version

from .lease import Lease

Key = tuple[str, Version]  # what a caller asks for: a name, and a version or label
RevisionId = tuple[str, str]  # a name, and its revision followed by those of its steps
CopyId = tuple[object, ...]  # tells two copies of one revision apart, if the first was damaged


class LeaseTree:
    """Most models have no steps. With another revision of any step, an ensemble is another one."""

    def __init__(self, lease: Lease, steps: list[tuple[Key, "LeaseTree"]]) -> None:
        self.lease, self.steps = lease, steps
        self.name, self.version = lease.name, lease.version
        below = [step.lease for _, step in self.all_steps()]
        self.revision_id: RevisionId = lease.name, "".join(x.revision for x in (lease, *below))
        self.copy_id: CopyId = (*lease._copy_id, *(step.copy_id for _, step in steps))
        self.own_copy_id = self.copy_id  # without the models that it needs in memory
        self.bytes: int = lease.bytes + sum({x._copy_id: x.bytes for x in below}.values())

    def __str__(self) -> str:
        return f"{self.name!r} version {self.version}"

    def all_steps(self) -> Iterator[tuple[Key, "LeaseTree"]]:
        """The steps, and their steps in turn."""
        for key, step in self.steps:
            yield key, step
            yield from step.all_steps()

    def has_path(self, path: str) -> bool:
        """`path` is spelled as the sidecar spells it."""
        return self.lease._sidecar_path == path or any(s.has_path(path) for _, s in self.steps)

    def second_lease(self) -> Lease:
        """Another lease on the model's own files, which stays open when this tree is closed."""
        return copy.copy(self.lease)

    def close(self) -> None:
        self.lease.close()
        for _, step in self.steps:
            step.close()
