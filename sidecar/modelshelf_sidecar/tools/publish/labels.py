"""Moves LATEST and the labels, and keeps the history that a rollback goes by.

The history is written before LATEST, so a kill in between leaves both true. While each version has
served in its turn there is no such file, as the versions' numbers then say the same.
"""

from contextlib import suppress

from ...contract.errors import ModelNotFound, ModelShelfError
from ...contract.markers import LABELS
from ...contract.names import Version
from .model_folder import MAX_HISTORY, ModelFolder, change, hold_latest, line
from .stores.base import Store


def promote(store: Store, version: Version, label: str | None) -> int:
    """`version` may be another label. Returns its number."""
    numbers: list[int] = []  # Later tries keep to the first one's, wherever a label has moved.

    def attempt(folder: ModelFolder) -> int:
        _check_has_versions(folder)
        if not numbers:
            candidate = next(folder.layout.candidates(version), None)
            numbers.append(candidate.version if candidate else 0)
        folder.check_can_serve(number := numbers[0])
        if label is None:
            make_latest(hold_latest(folder), number)
        else:
            file = folder.layout.label_file(label)
            folder.write(file.path if file else f"{LABELS}/{label}", line(number), file)
        return number

    return change(store, attempt)


def rollback(store: Store) -> int:
    """Returns the version that serves now."""
    targets: list[int] = []  # A write that seemed to fail may have got through: go back only once.

    def attempt(folder: ModelFolder) -> int:
        _check_has_versions(folder)
        if folder.latest in targets:
            return targets[-1]
        history = _history(folder)
        while history and (history[-1] == folder.latest or not folder.can_serve(history[-1])):
            history.pop()
        if not history:
            raise ModelNotFound(
                f"no version that served before is left at {folder.source}: "
                f"promote one instead, and {folder.layout.choices()}"
            )
        targets[:] = history[-1:]
        if (held := hold_latest(folder)).latest != folder.latest:
            return attempt(held)
        if not _goes_by_numbers(held, history):
            held.write_history(history)
        held.write_latest(history[-1])
        return history[-1]

    return change(store, attempt)


def make_latest(folder: ModelFolder, version: int) -> None:
    if folder.latest == version:
        return
    before = _history(folder)
    if _goes_by_numbers(folder, [*before, version]):
        folder.write_latest(version)
        return
    folder.write_history(before)
    folder.write_latest(version)
    with suppress(ModelShelfError):  # This only matters once someone edits LATEST by hand.
        if (now := ModelFolder(folder.store)).stored_history == before[-MAX_HISTORY:]:
            now.write_history([*before, version] if now.latest == version else before)


def _history(folder: ModelFolder) -> list[int]:
    """The versions that have served, up to the one that does now."""
    latest, stored = folder.latest, folder.stored_history
    if latest is None:
        return [*(stored or ())]
    earlier = [n for n in folder.layout.versions if n < latest] if stored is None else stored
    return [*earlier] if earlier[-1:] == [latest] else [*earlier, latest]


def _goes_by_numbers(folder: ModelFolder, history: list[int]) -> bool:
    by_numbers = [n for n in folder.layout.numbers_taken if n <= history[-1]]
    return folder.stored_history is None and history == by_numbers


def _check_has_versions(folder: ModelFolder) -> None:
    if not folder.layout.has_version_folders:
        raise ModelNotFound(
            f"there are no version folders at {folder.source}: "
            "give the address of one model, or publish a version first"
        )
