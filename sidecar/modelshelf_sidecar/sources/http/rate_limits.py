"""Keeps to a server's quota: requests wait after a refusal, and polls slow down before one."""

import re
import time
from typing import NamedTuple

from ...contract.errors import UpstreamError
from ...shared.bounded import BoundedDict
from ..retry import TRIES
from ..tally import pause_polls
from .answer import Answer

_LONGEST_WAIT, _LONGEST_QUIET = 60, 600  # in seconds
_LEFT = re.compile(r"\br\s*=\s*(\d{1,9})\s*;\s*t\s*=\s*(\d{1,9})")  # requests, and seconds
_ALLOWED = re.compile(r"\bq\s*=\s*(\d{1,9})")

_quiet_until: BoundedDict["Quota", float] = BoundedDict(1000)


class Quota(NamedTuple):
    """A server may have several, as the Hub has for its API and for its files."""

    origin: str
    name: str

    def wait(self, address: str) -> float:
        """Sits out a short rest that the server has asked for, and returns its seconds."""
        if (seconds := max(_quiet_until.get(self, 0) - time.monotonic(), 0)) > _LONGEST_WAIT:
            raise self._spent(address, seconds)
        time.sleep(seconds)
        return seconds

    def note(self, answer: Answer, address: str, waited: float) -> None:
        left = _LEFT.search(answer.headers.get("ratelimit", ""))
        if left:
            allowed = _ALLOWED.search(answer.headers.get("ratelimit-policy", ""))
            pause_polls(
                poll_pause(int(left[1]), int(left[2]), int(allowed[1]) if allowed else None)
            )
        if answer.status not in (429, 503):
            return
        after = re.fullmatch(r"\d{1,9}", answer.headers.get("retry-after", ""))
        asked = int(left[2]) if left and not int(left[1]) else int(after[0]) if after else 0
        if rest := min(asked, _LONGEST_QUIET):
            _quiet_until[self] = max(time.monotonic() + rest, _quiet_until.get(self, 0))
            if waited > _LONGEST_WAIT / TRIES:  # Else all the tries together would wait far longer.
                raise self._spent(address, rest)

    def _spent(self, address: str, seconds: float) -> UpstreamError:
        return UpstreamError(
            f"cannot read {address}: {self.origin} limits the rate of requests, and asks for "
            f"{seconds:.0f} s more of rest; try again then, and poll less often or sign in"
        )


def poll_pause(left: int, seconds: int, allowed: int | None) -> float:
    """Spreads polls over the seconds until the quota is renewed, and leaves half of it to loads.

    The server's count includes all who share the quota, so a fleet slows down together.
    """
    spare = left - (allowed or left) / 2
    return min(seconds / max(spare, 1), _LONGEST_QUIET)
