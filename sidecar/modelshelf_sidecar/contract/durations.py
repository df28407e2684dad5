"""Lengths of time as people write them."""

import re

from .errors import BadRequest

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d"}
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9}) ?([a-z]+) ?", re.ASCII)


def parse_duration(text: str) -> float:
    """In seconds, which is also what a bare number counts."""
    spelled = " ".join(text.lower().split())
    spelled += "s" if re.fullmatch(r"[\d.]+", spelled) else ""
    parts = [
        (float(amount), _SECONDS.get(_WORDS.get(unit.removesuffix("s"), unit), 0))
        for amount, unit in _PART.findall(spelled)
    ]
    if not parts or _PART.sub("", spelled) or not all(unit for _, unit in parts):
        raise BadRequest(f"{text!r:.80} is not a length of time: write it like 30s, 5m or 1h30m")
    return sum(amount * unit for amount, unit in parts)
