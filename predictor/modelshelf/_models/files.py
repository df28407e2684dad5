"""Gets a model's files from the sidecar, and says which others to try if they do not load."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    SidecarUnavailable,
)

from .._sidecar import calls
from .._sidecar.lease import Lease
from .._sidecar.lease_tree import Key, LeaseTree
from .._sidecar.transport import Transport
from .state import Revisions

FALLBACK_VERSIONS = 3
MAX_NESTING = 8


class Candidate(NamedTuple):
    """Files that might serve a key."""

    key: Key
    lower_steps: bool = False  # A lower version stands in for each step that has failed to load.
    is_update: bool = False  # A model serves the key already, so this does not count as a use.

    def __str__(self) -> str:
        return "a lower version of a step" if self.lower_steps else f"version {self.key[1]}"


class FileSource:
    def __init__(
        self, transport: Transport, steps_of: Callable[[Lease], list[Key]], revisions: Revisions
    ) -> None:
        self._transport, self._steps_of, self._revisions = transport, steps_of, revisions

    def lease(self, candidate: Candidate, within: tuple[str, ...] = ()) -> LeaseTree:
        """Waits until the sidecar has the files. `within` names the ensembles it is a step of."""
        name, version = candidate.key
        if name in within or len(within) > MAX_NESTING:
            raise InvalidModel(
                f"{' has '.join(map(repr, (*within, name)))} as a step: end that circle, "
                f"or nest at most {MAX_NESTING} deep"
            )
        with ExitStack() as on_error:  # An error's traceback would keep the leases open.
            lease = self._transport.run(calls.load(name, version, None, candidate.is_update))
            on_error.callback(lease.close)
            steps = []
            for key in self._steps_of(lease):
                try:
                    step = self._lease_step(candidate._replace(key=key), (*within, name))
                except (ModelNotFound, BadRequest) as error:
                    raise InvalidModel(f"{name!r} has the step {key[0]!r}, and {error}") from None
                on_error.callback(step.close)
                steps.append((key, step))
            on_error.pop_all()
        return LeaseTree(lease, steps)

    def is_outdated(self, key: Key, files: LeaseTree) -> bool:
        """Whether the sidecar now has other files for the key, or none."""
        try:
            with closing(self.lease(Candidate(key))) as current:
                return current.revision_id != files.revision_id
        except ModelShelfError as error:
            return isinstance(error, ModelNotFound)

    def is_on_disk(self, key: Key) -> bool:
        """Also true if the sidecar does not answer, since `lease` then fails without a download."""
        try:
            return self._transport.run(calls.is_on_disk(*key))
        except ModelShelfError:
            return True

    def not_delivered(self, key: Key, timeout: float | None) -> ModelShelfError:
        """The error for a caller whose timeout passed while it waited for the files."""
        if outage := self._transport.outage:
            return SidecarUnavailable(outage)
        return ModelNotReady(
            f"the sidecar at {self._transport.address} had not delivered {key[0]!r} after "
            f"{timeout:g} s: try again, or ask `modelshelf status` whether it is fetching"
        )

    def fallbacks(self, key: Key, failed: LeaseTree | None) -> Iterator[Candidate]:
        """What to try, in order, after the files that the sidecar gave for the key have failed."""
        name, version = key
        if failed and any(self._has_failed(step) for _, step in failed.all_steps()):
            yield from [Candidate(key, lower_steps=True)] * FALLBACK_VERSIONS
        if version is None:
            yield from (Candidate((name, lower)) for lower in self._earlier_latests(name))

    def _lease_step(self, candidate: Candidate, within: tuple[str, ...]) -> LeaseTree:
        (name, version), step = candidate.key, self.lease(candidate, within)
        if candidate.lower_steps and version is None and self._has_failed(step):
            for lower in self._earlier_latests(name):
                step.close()
                step = self.lease(Candidate((name, lower), lower_steps=True), within)
                if not self._has_failed(step):
                    break
        return step

    def _has_failed(self, step: LeaseTree) -> bool:
        return self._revisions[step.revision_id].failed_as_step

    def _earlier_latests(self, name: str) -> list[int]:
        """The versions that served before the latest, so no trial and none that was rolled back."""
        with suppress(ModelShelfError):
            status = self._transport.run(calls.model(name, at_source=True))
            if (latest := status["latest"]) is not None:
                lower = [v for v in reversed(status["versions"]) if v < latest]
                return status.get("served_before", lower)[:FALLBACK_VERSIONS]
        return []
