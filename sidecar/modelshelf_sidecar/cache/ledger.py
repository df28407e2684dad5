"""Counts bytes against the budget. It touches no disk and never waits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set

# The items that an owner needs, and the bytes of each. An item under the owner's own name is its
# bookkeeping; the others are files, which owners may share.
Costs = Mapping[str, int]


class Ledger:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.overhead = 0  # bytes that belong to no owner
        self._claims: dict[str, Costs] = {}
        self._sharers: Counter[str] = Counter()
        self._claimed = 0

    @property
    def total(self) -> int:
        return self.overhead + self._claimed

    @property
    def item_count(self) -> int:
        return len(self._sharers)

    def costs_of(self, owner: str) -> Costs:
        return self._claims.get(owner, {})

    def owners_of(self, items: Set[str]) -> list[str]:
        """It goes through all owners."""
        return [owner for owner, costs in self._claims.items() if not items.isdisjoint(costs)]

    def shortfall(self, costs: Costs) -> int:
        return self.total + self._uncounted(costs) - self.budget

    def claim(self, owner: str, costs: Costs) -> int:
        """Adds to what the owner has. Returns the bytes that were not counted yet."""
        added, earlier, sharers = 0, self.costs_of(owner), self._sharers
        for item, size in costs.items():
            if item not in earlier:
                added += 0 if item in sharers else size
                sharers[item] = sharers.get(item, 0) + 1
        self._claims[owner] = {**earlier, **costs}
        self._claimed += added
        return added

    def claim_present(self, owner: str, costs: Costs) -> None:
        """Claims the items that others have already, so that they stay when those go."""
        self.claim(owner, {item: size for item, size in costs.items() if item in self._sharers})

    def release(self, owner: str) -> None:
        for item, size in self._claims.pop(owner, {}).items():
            self._sharers[item] -= 1
            if not self._sharers[item]:
                del self._sharers[item]
                self._claimed -= size

    def freed_by(self, owners: Iterable[str]) -> list[str]:
        """The items that nobody else needs."""
        leaving = Counter(item for owner in owners for item in self.costs_of(owner))
        return [item for item, count in leaving.items() if count == self._sharers[item]]

    def victims(self, short: int, candidates: Iterable[str]) -> list[str] | None:
        """The first of the candidates, as few as free `short` bytes. None if all of them do not."""
        leaving: Counter[str] = Counter()

        def frees(owner: str) -> dict[str, int]:
            return {
                item: size
                for item, size in self._claims[owner].items()
                if leaving[item] == self._sharers[item]
            }

        chosen: list[str] = []
        remaining = iter(candidates)
        while short > 0:
            if (owner := next(remaining, None)) is None:
                return None
            chosen.append(owner)
            leaving.update(self._claims[owner].keys())
            short -= sum(frees(owner).values())

        # An owner whose files all stay, since others share them, would go for nothing.
        spared = set()
        for owner in reversed(chosen):
            claim = self._claims[owner]
            if len(claim) > 1 and frees(owner).keys() == {owner} and short + claim[owner] <= 0:
                short += claim[owner]
                spared.add(owner)
        return [owner for owner in chosen if owner not in spared]

    def _uncounted(self, costs: Costs) -> int:
        return sum(size for item, size in costs.items() if item not in self._sharers)
