"""What must happen when this process forks.

A child has only the thread that forked. Whatever owns threads, or locks that other threads may have
held, registers a hook here to start afresh.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# By owner, and with whether the hook starts a thread.
_hooks: weakref.WeakKeyDictionary[Any, tuple[Callable[[Any], object], bool]] = (
    weakref.WeakKeyDictionary()
)


def after_fork(owner: T, hook: Callable[[T], object], starts_thread: bool = False) -> None:
    """Has each child call `hook(owner)`, for as long as the owner lives.

    Hooks that start a thread run last, so that the thread finds everything else ready.
    """
    _hooks[owner] = hook, starts_thread


def lock_held_across_forks() -> threading.Lock:
    """A fork waits for this lock, so a child never sees half of a change that it guards."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _run_hooks() -> None:
    for owner, (hook, _) in sorted(_hooks.items(), key=lambda item: item[1][1]):
        hook(owner)


os.register_at_fork(after_in_child=_run_hooks)
