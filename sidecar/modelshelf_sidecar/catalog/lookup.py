"""What one listing of a source said about a model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..contract.errors import ModelNotFound, ModelShelfError
from ..contract.names import Version
from .revision import Revision


class Held(NamedTuple):
    """Why the highest version is not the latest."""

    below: int
    by: str  # such as LATEST


@dataclass(frozen=True)
class Refusal:
    """The source answered, and has nothing that can serve."""

    error: ModelShelfError
    local_path: str | None = None  # where the flawed files are, if they are local

    @property
    def is_deletion(self) -> bool:
        return isinstance(self.error, ModelNotFound)


Outcome = Revision | Refusal


@dataclass(frozen=True)
class Lookup:
    outcomes: dict[Version, Outcome]  # for each version that was asked for
    versions: list[int] = field(default_factory=list)  # all that the source has
    labels: list[str] = field(default_factory=list)
    held: Held | None = None
    passed_over: ModelShelfError | None = None  # why a higher version is not the latest

    def revision(self, version: Version) -> Revision:
        outcome = self.outcomes[version]
        if isinstance(outcome, Refusal):
            raise outcome.error
        return outcome
