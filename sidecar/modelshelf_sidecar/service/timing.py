"""The clock, and the times that the sidecar waits. Tests pass in their own."""

import time
from typing import NamedTuple

from ..cache.disk_cache import CacheTiming
from ..shared.backoff import USUAL_BACKOFF, Backoff, Clock
from ..sources.retry import USUAL_RETRIES, Retries


class Timing(NamedTuple):
    clock: Clock = time.monotonic
    cache: CacheTiming = CacheTiming()
    requests: Retries = USUAL_RETRIES  # to a source
    failed_fetch: Backoff = USUAL_BACKOFF
    # The flaw may have come about on the way here, but each try costs a download.
    flawed_revision: Backoff = Backoff(first=1, growth=5, longest=24 * 3600)
    failed_verification: Backoff = Backoff(first=30, growth=2, longest=3600)
    failed_task: Backoff = USUAL_BACKOFF
    not_found_seconds: float = 5  # how long a source's "no such model" stands
    tidy_seconds: float = 1
