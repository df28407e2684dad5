"""A change of an LRU order that OrderedDict lacks."""

from collections import OrderedDict
from itertools import takewhile
from typing import Any, TypeVar

K = TypeVar("K")


def move_after(order: OrderedDict[K, Any], key: K, other: K) -> None:
    """So an update takes the place of what it replaces, and does not count as a use."""
    later = list(takewhile(lambda each: each != other, reversed(order)))
    for moved in (key, *(each for each in reversed(later) if each != key)):
        order.move_to_end(moved)
