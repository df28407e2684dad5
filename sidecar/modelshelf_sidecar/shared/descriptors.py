"""Each lease and each connection takes a descriptor, and the usual soft limit is only 1,024."""

import resource
from contextlib import suppress
from functools import cache

_ENOUGH = 1 << 16


@cache
def allow_more_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # A sandbox may forbid it, and most programs get by.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
