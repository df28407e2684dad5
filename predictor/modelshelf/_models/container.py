"""The memory and the cores that this process's container may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Capacity(NamedTuple):
    bytes: int
    scope: str  # the same for all the processes that draw on it


def container_capacity(root: Path = Path("/")) -> Capacity:
    """The lowest limit of this process's cgroup and those above it, or else the host's memory."""
    found = [Capacity(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "host")]
    for folder, is_version_1 in _cgroups(root, "memory"):
        file = "memory.limit_in_bytes" if is_version_1 else "memory.max"
        with suppress(OSError, ValueError):  # not there, or "max"
            found.append(
                Capacity(int((folder / file).read_text()), f"cgroup{folder.stat().st_ino}")
            )
    return min(found, key=lambda capacity: capacity.bytes)


def container_cores(root: Path = Path("/")) -> int:
    """Those that this process may run on, or fewer if a cgroup has a quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    found = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for folder, is_version_1 in _cgroups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            found += [math.ceil(quota / period)] if quota > 0 else []
    return min(found)


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and those above it, and whether they are version 1's."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # A container may have just its own group mounted, at the top, under the host's name for it.
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            yield mount / folder, bool(controllers)
