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

    def number_in(folder: ModelFolder) -> int:
        _check_has_versions(folder)
        return next((revision.version for revision in folder.layout.candidates(version)), 0)

    number = change(store, number_in)

    def attempt(folder: ModelFolder) -> int:
        folder.check_can_serve(number)
        if label is None:
            make_latest(hold_latest(folder), number)
        else:
            file = folder.layout.label_file(label)
            folder.write(file.path if file else f"{LABELS}/{label}", line(number), file)
        return number

    return change(store, attempt)


def rollback(store: Store) -> int:
    """Returns the version that serves now."""
    target = None

    def attempt(folder: ModelFolder) -> int:
        nonlocal target
        _check_has_versions(folder)
        if target is not None and folder.latest == target:  # An earlier try did get through.
            return target
        _history_after_rollback(folder)  # So that a refusal comes before anything is written.
        history = _history_after_rollback(folder := hold_latest(folder))
        if not _goes_by_numbers(folder, history):
            folder.write_history(history)
        folder.write_latest(target := history[-1])
        return target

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


def _history_after_rollback(folder: ModelFolder) -> list[int]:
    history = _history(folder)
    while history and (history[-1] == folder.latest or not folder.can_serve(history[-1])):
        history.pop()
    if not history:
        raise ModelNotFound(
            f"no version that served before is left at {folder.source}: "
            f"promote one instead, and {folder.layout.choices()}"
        )
    return history


def _goes_by_numbers(folder: ModelFolder, history: list[int]) -> bool:
    by_numbers = [n for n in folder.layout.numbers_taken if n <= history[-1]]
    return folder.stored_history is None and history == by_numbers


def _check_has_versions(folder: ModelFolder) -> None:
    if not folder.layout.has_version_folders:
        raise ModelNotFound(
            f"there are no version folders at {folder.source}: "
            "give the address of one model, or publish a version first"
        )
