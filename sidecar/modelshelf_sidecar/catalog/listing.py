"""Lists a model's folder in few requests, whether it has one version or a thousand."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from typing import TypeVar

from ..contract.errors import InvalidModel
from ..contract.markers import SUMS, UNFINISHED
from ..contract.names import version_number
from ..sources.base import MAX_FILES, File, Folder, RemoteSource, Source

T = TypeVar("T")

_ONE_PAGE = 1000


class Listing(ABC):
    """Paths are relative to the model's folder, and the folder "" is that folder itself."""

    files: list[File]  # directly in the folder
    folders: list[str]

    @abstractmethod
    def below(self, folder: str) -> list[File]: ...

    def has_content(self, folder: str) -> bool:
        """False for a folder that holds no more than the likes of `.keep` and `.DS_Store`."""
        return _any_visible(self.below(folder))

    def is_unfinished(self, folder: str) -> bool:
        """Whether a publisher is at work on that version's folder, or was killed at it."""
        return any(file[:2] == (f"{folder}/{SUMS}", len(UNFINISHED)) for file in self.below(folder))

    def seems_unfinished(self, folder: str) -> bool:
        """The same, as far as that takes no further request."""
        return self.is_unfinished(folder)


class WholeListing(Listing):
    def __init__(self, files: list[File]) -> None:
        self._below = defaultdict(list, {"": files})
        self.files = []
        for file in files:
            folder, slash, _ = file.path.partition("/")
            if not slash:
                self.files.append(file)
            elif folder:
                self._below[folder].append(file)
        self.folders = [folder for folder in self._below if folder and self.has_content(folder)]

    def below(self, folder: str) -> list[File]:
        return self._below[folder]


class _LazyListing(Listing):
    """Lists a subfolder when it is asked for."""

    def __init__(self, source: Source, seen: Iterable[File] = ()) -> None:
        self._source, self._seen = source, seen
        self._below: dict[str, list[File]] = {}
        entries = _within_limit(source.entries(), source)
        self.files = [entry for entry in entries if isinstance(entry, File)]
        self.folders = [entry.path for entry in entries if isinstance(entry, Folder)]
        if not isinstance(source, RemoteSource):  # Remotely, this would cost a request for each.
            self.folders = [
                folder
                for folder in self.folders
                if version_number(folder) is None or _any_visible(source.child(folder).walk())
            ]

    def has_content(self, folder: str) -> bool:
        if folder:
            return super().has_content(folder)
        return _any_visible(chain(self._seen, self.files, self._source.walk()))

    def seems_unfinished(self, folder: str) -> bool:
        if isinstance(self._source, RemoteSource):
            return folder in self._below and self.is_unfinished(folder)
        sums = self._source.child(f"{folder}/{SUMS}").as_file()
        return sums is not None and sums.size == len(UNFINISHED)

    def below(self, folder: str) -> list[File]:
        if folder not in self._below:
            place = self._source.child(folder) if folder else self._source
            files = _within_limit(place.walk(), place)
            prefix = folder and f"{folder}/"
            self._below[folder] = [file._replace(path=prefix + file.path) for file in files]
        return self._below[folder]


def list_folder(source: Source) -> Listing:
    if not isinstance(source, RemoteSource):
        return _LazyListing(source)
    if not source.has_versions:
        return WholeListing(list(source.walk()))
    if not source.lists_flat:
        return _LazyListing(source)
    # Most models fit in one page with all their versions, and then that is the only request.
    first = list(islice(source.walk(), _ONE_PAGE))
    return WholeListing(first) if len(first) < _ONE_PAGE else _LazyListing(source, first)


def _within_limit(entries: Iterable[T], place: Source) -> list[T]:
    if len(listed := list(islice(entries, MAX_FILES + 1))) > MAX_FILES:
        raise InvalidModel(
            f"{place} has over {MAX_FILES:,} files, the most that a model may have: "
            "check that it is a model, and not a folder above one"
        )
    return listed


def _any_visible(files: Iterable[File]) -> bool:
    return any(not file.path.rpartition("/")[2].startswith(".") for file in files)
