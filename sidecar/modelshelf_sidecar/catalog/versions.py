"""Reads a model's folder: which versions it has, and which one is the latest."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Self

from .. import formats
from ..contract.errors import InvalidModel, ModelNotFound
from ..contract.names import version_number
from ..sources.base import File, Source
from ..sources.local import LocalSource
from .listing import Listing, WholeListing, list_folder
from .revision import Revision

_MAX_LATEST_BYTES = 256
_HUB_FOLDERS = {"refs", "snapshots"}
_DOTTED = re.compile(r"v?\d+(\.\d+)+", re.ASCII | re.IGNORECASE)


class Layout:
    """What one source held when it was listed."""

    def __init__(self, source: Source, root: Source, listing: Listing) -> None:
        self.source, self._root, self._listing = source, root, listing
        self._folders = self._version_folders() if source.has_versions else {}

    @classmethod
    def of_folder(cls, source: Source) -> Self | None:
        listing = list_folder(source)
        return cls(source, source, listing) if listing.has_content("") else None

    @classmethod
    def of_file(cls, parent: Source, file: File) -> Self:
        return cls(parent.child(file.path), parent, WholeListing([file]))

    @property
    def versions(self) -> list[int]:
        return sorted(self._folders) or [1]

    @property
    def is_one_file(self) -> bool:
        return self._root is not self.source

    @property
    def has_version_folders(self) -> bool:
        return bool(self._folders)

    @property
    def held_below(self) -> int | None:
        """The highest version, if LATEST names a lower one."""
        named, highest = self.named_latest, self.versions[-1]
        return highest if named is not None and named < highest else None

    def candidates(self, version: int | None) -> Iterator[Revision]:
        """The revisions that may answer for a version, or for the latest, the best first."""
        if version is None:
            version = self.named_latest
        if version is not None and not self._has(version):
            raise ModelNotFound(f"{self.source} has no version {version}: {self._choices()}")
        numbers = reversed(self.versions) if version is None else [version]
        return (self._revision(number) for number in numbers if self._has(number))

    def _has(self, version: int) -> bool:
        if not self._folders:
            return version == 1
        return version in self._folders and self._listing.has_content(self._folders[version])

    def _choices(self) -> str:
        highest = ", ".join(self._folders.get(number, "1") for number in self.versions[-10:])
        return f"choose one of {'…, ' if len(self.versions) > 10 else ''}{highest}"

    def _revision(self, version: int) -> Revision:
        left_out: frozenset[str] = frozenset()
        if self._folders:
            entry = self._folders[version]
            left_out = self.beside_versions
            beside = [file for file in self._listing.files if not _is_latest_file(file)]
            shared = (
                file for folder in self._triton_folders for file in self._listing.below(folder)
            )
            files = [*beside, *shared, *self._listing.below(entry)]
        elif entry := self._hub_snapshot() or "":
            files = self._listing.below(entry)
        else:
            files = self._listing.below("")
            entry = files[0].path if self.is_one_file else ""
        listed = _without_folder_markers(files)
        return Revision(self.source, version, self._root, entry, listed, left_out)

    @cached_property
    def _triton_folders(self) -> set[str]:
        is_tritons = any(file.path == "config.pbtxt" for file in self._listing.files)
        return {*self._listing.folders} & {*formats.TRITON_FOLDERS} if is_tritons else set()

    @cached_property
    def beside_versions(self) -> frozenset[str]:
        others = {*self._listing.folders} - {*self._folders.values(), *self._triton_folders}
        return frozenset({*others, "LATEST", *(file.path for file in self._listing.files)})

    def _version_folders(self) -> dict[int, str]:
        spellings = defaultdict(list)
        for folder in self._listing.folders:
            if (number := version_number(folder)) is not None:
                spellings[number].append(folder)
        for number, folders in spellings.items():
            if len(folders) > 1:
                folders[:] = list(filter(self._listing.has_content, folders)) or folders[:1]
            if len(folders) > 1:
                raise InvalidModel(
                    f"the folders {' and '.join(map(repr, folders))} in {self.source} "
                    f"are each version {number}: keep only one"
                )
        dotted = list(filter(is_dotted, self._listing.folders))
        if dotted and not spellings and not formats.detect([f.path for f in self._listing.files]):
            raise InvalidModel(
                f"folders like {dotted[0]!r} in {self.source} are not versions: "
                "name them with a whole number (7, 007, v7) or a date (2025-06-01)"
            )
        return {number: folders[0] for number, folders in spellings.items()}

    @cached_property
    def named_latest(self) -> int | None:
        if self._folders and "LATEST" in self._listing.folders:
            raise InvalidModel(
                f"{self.source.child('LATEST')} is a folder or a link to one: "
                "make it a text file that holds the version"
            )
        file = min(filter(_is_latest_file, self._listing.files), default=None)
        if file is None or self.is_one_file or not self.source.has_versions:
            return None
        number = version_number(named := self._word_in(file))
        if number is None and not self._folders:
            return None  # Some training tools write a file of that name among the weights.
        if number is None or not self._has(number):
            # Falling back to the highest would undo the rollback that the file was meant to be.
            raise InvalidModel(
                f"{self.source.child(file.path)} says {named!r:.80}, which is no version there: "
                f"{'save it as UTF-8' if not named.isprintable() else self._choices()}"
            )
        return number

    def _hub_snapshot(self) -> str | None:
        """In a repository of the Hub's local cache, the folder of the commit that main is at."""
        if not isinstance(self.source, LocalSource) or not {*self._listing.folders} >= _HUB_FOLDERS:
            return None
        ref = self.source.child("refs/main").as_file()
        commit = ref and self._word_in(ref._replace(path="refs/main"))
        if not commit or not commit.isalnum():
            return None
        if not self._listing.has_content(folder := f"snapshots/{commit}"):
            raise InvalidModel(f"{self.source.child(folder)} has no files: finish the download")
        return folder

    def _word_in(self, file: File) -> str:
        content = self.source.read_start(file, _MAX_LATEST_BYTES)
        return content.decode("utf-8-sig", "replace").strip().strip("\"'/")


def _without_folder_markers(files: list[File]) -> tuple[File, ...]:
    """Some tools write an empty key `a` to stand for the folder `a/`."""
    folders = {f.path[: slash.start()] for f in files for slash in re.finditer("/", f.path)}
    return tuple(file for file in files if not file.is_empty or file.path not in folders)


def is_dotted(folder: str) -> bool:
    """Whether the name looks meant as a version, like 1.0, although it is none."""
    return bool(_DOTTED.fullmatch(folder))


def _is_latest_file(file: File) -> bool:
    return file.path.upper() == "LATEST"
