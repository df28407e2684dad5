"""Sizes as people write and read them."""

import re
from dataclasses import dataclass
from decimal import Decimal

from .errors import BadRequest

_SIZE = re.compile(
    r"(?P<amount>\d{1,20}(?:\.\d{1,20})?)\s*(?:(?P<percent>%)|(?:(?P<power>[kmgtp])(?P<binary>i)?)?b?)",
    re.ASCII,
)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of a whole that is known only later."""

    amount: Decimal
    percent: bool = False

    def __str__(self) -> str:
        return f"{self.amount:f}{'%' * self.percent}"

    def bytes_of(self, whole: int) -> int:
        return int(self.amount * whole / 100 if self.percent else self.amount)


def parse_size(size: str | int) -> Size:
    match = _SIZE.fullmatch(str(size).strip().lower())
    amount = Decimal(match["amount"] if match else 0)
    if not match or not amount or (match["percent"] and amount > 100):
        raise BadRequest(
            f"{size!r:.80} is not a size: write it like 20GiB, 1.5GB, 20Gi, 80% "
            "or a number of bytes, above zero"
        )
    if match["power"]:
        amount *= (1024 if match["binary"] else 1000) ** ("kmgtp".index(match["power"]) + 1)
    return Size(amount, percent=bool(match["percent"]))


def format_size(size: int) -> str:
    # What would be rounded up to 1024.0 takes the next unit.
    power = next((power for power in range(5) if round(size / 1024**power, 1) < 1024), 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{size} B"
