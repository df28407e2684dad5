"""Remembers a failure, for longer each time."""

import time
from dataclasses import dataclass
from typing import Self

from .errors import ModelShelfError

FIRST_SECONDS = 1.0
MAX_SECONDS = 60.0


@dataclass(frozen=True)
class Failure:
    """The error's words alone: the error itself would keep its frames alive."""

    kind: type[ModelShelfError]
    message: str
    pause: float
    until: float

    @classmethod
    def of(
        cls,
        error: ModelShelfError,
        earlier: "Failure | None",
        growth: float = 2,
        longest: float = MAX_SECONDS,
    ) -> Self:
        pause = min(earlier.pause * growth, longest) if earlier else FIRST_SECONDS
        return cls(type(error), str(error), pause, time.monotonic() + pause)

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.until

    def error(self) -> ModelShelfError:
        return self.kind(self.message)
