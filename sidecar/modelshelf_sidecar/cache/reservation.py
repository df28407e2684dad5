"""A request for space in the disk cache, and the ways in which it can be refused."""

from dataclasses import dataclass

from ..contract.digest import digest
from ..contract.errors import CacheFull, ModelTooLarge
from ..contract.sizes import format_size
from ..store.snapshot import Snapshot
from .ledger import Costs


class GaveWay(Exception):
    """Two fetches that each wait for more space could wait for ever, so the later one gives up.

    Its next try asks for all that it needs at once.
    """


@dataclass(eq=False)
class Reservation:
    what: str  # for messages
    owner: str  # on the ledger
    costs: Costs
    replacing: Snapshot | None = None  # It has to stay while the new snapshot is written.
    may_grow: bool = False  # The size shows only on the way, as that of an archive's contents does.
    resumable: bool = False  # What it has written stays when the sidecar stops.

    @property
    def bytes(self) -> int:
        return sum(self.costs.values())

    def pad_to(self, total: int) -> None:
        """Adds an item that stands for no file, and that brings the sum up to `total`."""
        padding = digest(self.owner, "pad", len(self.costs))
        self.costs = {**self.costs, padding: max(total - self.bytes, 0)}

    def too_large(self, needed: int, budget: int) -> ModelTooLarge:
        return ModelTooLarge(
            f"{self.what} needs {needed:,} bytes of disk with the cache's records, and "
            f"the whole budget is {budget:,} ({format_size(budget)}): raise --disk-budget"
        )

    def no_room(self) -> CacheFull:
        if self.replacing:
            return CacheFull(
                f"there is no room for {self.what} beside the revision that it is to replace, "
                "which goes on serving: raise --disk-budget, or evict the model and load it again"
            )
        return CacheFull(
            f"there is no room for {self.what}, as what fills the cache is in use or pinned: "
            "try again, release or unpin a model, or raise --disk-budget"
        )
