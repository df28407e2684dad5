"""From the setting --disk-budget to a number of bytes."""

from ..base.logs import log
from ..contract.errors import BadRequest
from ..contract.sizes import Size, format_size
from ..store.disk_cost import DiskCosts


def budget_in_bytes(setting: Size | None, used: int, disk: DiskCosts) -> int:
    """By default it is half of the space that the cache can have, but no less than it uses.

    So a start on a volume that someone else has filled evicts nothing.
    """
    free = disk.volume_free()
    default = max((used + free) // 2, used, disk.least_budget)
    budget = setting.bytes_of(disk.volume_size()) if setting else default
    if budget < disk.least_budget:
        raise BadRequest(
            f"a disk budget of {format_size(budget)} does not hold the cache's own records: "
            "give --disk-budget a larger size, with its unit, such as 20GiB"
        )
    if budget > used + free or free < disk.least_budget:
        log.warning("the volume has only %s for the cache's budget", format_size(used + free))
    return budget
