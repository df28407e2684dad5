"""Asks the sidecar for a model's files, with those of the models that it is made of."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
)
from modelshelf_sidecar.shared.bounded import BoundedDict

from .._sidecar import calls
from .._sidecar.lease import Key, Lease
from .._sidecar.transport import Transport

FALLBACK_VERSIONS = 3
MAX_NESTING = 8


class Leasing:
    def __init__(self, transport: Transport, parts_of: Callable[[Lease], list[Key]]) -> None:
        self._transport, self._parts_of = transport, parts_of
        self.failed_parts: BoundedDict[tuple[str, str], None] = BoundedDict(1000)

    def lease(self, key: Key, falls_back: bool = False, within: tuple[str, ...] = ()) -> Lease:
        """With `falls_back`, a lower version stands in for a part that has failed to load."""
        name, version = key
        if name in within or len(within) > MAX_NESTING:
            raise InvalidModel(
                f"{' has '.join(map(repr, (*within, name)))} as a step: end that circle, "
                f"or nest at most {MAX_NESTING} deep"
            )
        with ExitStack() as unless_whole:  # An error's traceback would keep it held.
            lease = self._transport.run(calls.load(name, version, None))
            unless_whole.callback(lease.close)
            for part in self._parts_of(lease):
                try:
                    lease._add_part(part, self._part(part, falls_back, (*within, name)))
                except (ModelNotFound, BadRequest) as error:
                    raise InvalidModel(f"{name!r} has the step {part[0]!r}, and {error}") from None
            unless_whole.pop_all()
        return lease

    def versions_below_latest(self, name: str) -> list[int]:
        with suppress(ModelShelfError):
            status = self._transport.run(calls.model(name, at_source=True))
            if (latest := status["latest"]) is not None:
                return [v for v in status["versions"] if v < latest][::-1][:FALLBACK_VERSIONS]
        return []

    def _part(self, key: Key, falls_back: bool, within: tuple[str, ...]) -> Lease:
        (name, version), part = key, self.lease(key, falls_back, within)
        if falls_back and version is None and part._identity in self.failed_parts:
            for lower in self.versions_below_latest(name):
                part.close()
                part = self.lease((name, lower), falls_back, within)
                if part._identity not in self.failed_parts:
                    break
        return part
