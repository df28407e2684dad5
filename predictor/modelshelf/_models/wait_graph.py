"""Which load waits for which, so that loaders that need each other get an error and do not hang.

A key waits for the revision that is being loaded for it. A revision waits for each key that its
loader has asked for.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from modelshelf_sidecar.contract.errors import InvalidModel

from .._threads.fork import after_fork
from .._threads.locks import ForkSafeLock
from .state import KeyState, RevisionState

Node = KeyState | RevisionState


class WaitGraph:
    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._edges: list[tuple[Node, Node]] = []  # The first waits for the second.
        after_fork(self, lambda graph: graph._edges.clear())

    @contextmanager
    def waiting(self, waiter: Node, awaited: Node) -> Iterator[None]:
        """Raises InvalidModel if the wait could never end."""
        with self._lock:
            if circle := self._path(awaited, waiter):
                names = [str(node) for node in circle if isinstance(node, RevisionState)]
                raise InvalidModel(
                    f"the load of {', which needs '.join([*names, names[0]])} waits for itself: "
                    "end that circle, in their loaders or their `base`"
                )
            self._edges.append((waiter, awaited))
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):  # A forked child has cleared the edges.
                self._edges.remove((waiter, awaited))

    def is_needed_by_a_loader(self, key: KeyState) -> bool:
        with self._lock:
            return any(awaited is key for _, awaited in self._edges)

    def _path(self, start: Node, goal: Node) -> list[Node]:
        if start is goal:
            return [goal]
        for waiter, awaited in self._edges:
            if waiter is start and (rest := self._path(awaited, goal)):
                return [start, *rest]
        return []


# One for the process, since a loader may use another predictor than its own.
wait_graph = WaitGraph()
