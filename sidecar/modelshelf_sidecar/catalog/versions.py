"""Reads a model's folder: which versions it has, which is the latest, and what its labels name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Self

from .. import formats
from ..contract.errors import InvalidModel, ModelNotFound
from ..contract.markers import HISTORY, LABELS, LATEST, NO_VERSION
from ..contract.names import Version, is_label, version_number
from ..shared.bounded import BoundedDict
from ..sources.base import File, RemoteSource, Source
from ..sources.local import LocalSource
from .listing import Listing, WholeListing, list_folder
from .lookup import Held
from .revision import Revision

_MAX_LATEST_BYTES = 256
_MAX_HISTORY_BYTES = 4096
_HUB_FOLDERS = {"refs", "snapshots"}
_DOTTED = re.compile(r"v?\d+(\.\d+)+", re.ASCII | re.IGNORECASE)

# By content key, so that a poll reads LATEST or a label only when its listing shows a change.
_words: BoundedDict[str, str] = BoundedDict(100_000)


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
        finished = (n for n, at in self._folders.items() if not self._listing.seems_unfinished(at))
        return sorted(finished) if self._folders else [1]

    @property
    def numbers_taken(self) -> list[int]:
        """Of all version folders, also those whose publishers have not finished."""
        return sorted(self._folders)

    @property
    def labels(self) -> list[str]:
        return sorted(self._label_files)

    @property
    def is_one_file(self) -> bool:
        return self._root is not self.source

    @property
    def has_version_folders(self) -> bool:
        return bool(self._folders)

    @property
    def held(self) -> Held | None:
        named, highest = self.named_latest, max(self.versions, default=0)
        is_held = named is not None and named < highest
        return Held(highest, self.source.latest_is) if is_held else None

    def candidates(self, version: Version) -> Iterator[Revision]:
        """The revisions that may answer for a version, a label or the latest, the best first."""
        if not isinstance(version, int):
            version = self.named_latest if version is None else self._named_by(version)
        if version is not None and not self.has(version):
            if version in self._folders and self._listing.is_unfinished(self._folders[version]):
                raise ModelNotFound(
                    f"version {version} of {self.source} is being published, or its publisher "
                    f"was stopped: wait for it, or {self.choices()}"
                )
            raise ModelNotFound(f"{self.source} has no version {version}: {self.choices()}")
        numbers = reversed(self.versions) if version is None else [version]
        return (self._revision(number) for number in numbers if self.has(number))

    def has(self, version: int) -> bool:
        if not self._folders:
            return version == 1
        folder, listing = self._folders.get(version), self._listing
        return bool(folder and listing.has_content(folder) and not listing.is_unfinished(folder))

    def choices(self) -> str:
        if not (versions := self.versions):
            return "publish one"
        highest = ", ".join(self._folders.get(number, "1") for number in versions[-10:])
        return f"choose one of {'…, ' if len(versions) > 10 else ''}{highest}"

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
        return frozenset({*others, LATEST, *(file.path for file in self._listing.files)})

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
    def latest_file(self) -> File | None:
        if self._folders and LATEST in self._listing.folders:
            raise InvalidModel(
                f"{self.source.child(LATEST)} is a folder or a link to one: "
                "make it a text file that holds the version"
            )
        if self.is_one_file or not self.source.has_versions:
            return None
        return min(filter(_is_latest_file, self._listing.files), default=None)

    @cached_property
    def named_latest(self) -> int | None:
        if (file := self.latest_file) is None:
            return None
        if (word := self.word_in(file)) == NO_VERSION:
            raise ModelNotFound(
                f"{self.source.latest_is} names no version of {self.source} yet: "
                "let it name one, or ask for one by its number"
            )
        if version_number(word) is None and not self._folders:
            return None  # Some training tools write a file of that name among the weights.
        return self._version_in(file, word)

    def served_before(self, version: int) -> list[int]:
        """The versions that were the latest before that one, the last first."""
        if not self.source.keeps_history:
            return []
        file = next((f for f in self._listing.below(LABELS) if f.path == HISTORY), None)
        lower = [number for number in self.versions if number < version]
        earlier = read_history(self.source, file) if file else lower
        there = set(self.versions) - {version}
        return [number for number in dict.fromkeys(reversed(earlier)) if number in there]

    def label_file(self, label: str) -> File | None:
        if len(files := self._label_files.get(label, [])) > 1:
            both = " and ".join(str(self.source.child(file.path)) for file in files[:2])
            raise InvalidModel(f"{both} are each the label {label!r}: keep only one")
        return files[0] if files else None

    @cached_property
    def _label_files(self) -> dict[str, list[File]]:
        files = defaultdict(list)
        has_labels = self._folders and LABELS in self._listing.folders
        for file in self._listing.below(LABELS) if has_labels else ():
            if is_label(label := file.path.partition("/")[2].lower()):
                files[label].append(file)
        return files

    def _named_by(self, label: str) -> int:
        if file := self.label_file(label):
            return self._version_in(file, self.word_in(file))
        known = f"use one of {', '.join(self.labels[:10])}" if self.labels else "set it"
        raise ModelNotFound(f"{self.source} has no label {label!r}: {known}, or give a version")

    def _version_in(self, file: File, word: str) -> int:
        if (number := version_number(word)) is None or not self.has(number):
            # Falling back to the highest would undo the rollback that the file was meant to be.
            raise InvalidModel(
                f"{self.source.child(file.path)} says {word!r:.80}, which is no version there: "
                f"{'save it as UTF-8' if not word.isprintable() else self.choices()}"
            )
        return number

    def _hub_snapshot(self) -> str | None:
        """In a repository of the Hub's local cache, the folder of the commit that main is at."""
        if not isinstance(self.source, LocalSource) or not {*self._listing.folders} >= _HUB_FOLDERS:
            return None
        ref = self.source.child("refs/main").as_file()
        commit = ref and self.word_in(ref._replace(path="refs/main"))
        if not commit or not commit.isalnum():
            return None
        if not self._listing.has_content(folder := f"snapshots/{commit}"):
            raise InvalidModel(f"{self.source.child(folder)} has no files: finish the download")
        return folder

    def word_in(self, file: File) -> str:
        source = self.source
        key = source.content_key(file) if isinstance(source, RemoteSource) and file.tag else None
        if key is None or (word := _words.get(key)) is None:
            content = source.read_start(file, _MAX_LATEST_BYTES)
            word = content.decode("utf-8-sig", "replace").strip().strip("\"'/")
            if key:
                _words[key] = word
        return word


def read_history(source: Source, file: File) -> list[int]:
    words = source.read_start(file._replace(path=HISTORY), _MAX_HISTORY_BYTES).split()
    return [int(word) for word in words if word.isdigit()]


def _without_folder_markers(files: list[File]) -> tuple[File, ...]:
    """Some tools write an empty key `a` to stand for the folder `a/`."""
    folders = {f.path[: slash.start()] for f in files for slash in re.finditer("/", f.path)}
    return tuple(file for file in files if not file.is_empty or file.path not in folders)


def is_dotted(folder: str) -> bool:
    """Whether the name looks meant as a version, like 1.0, although it is none."""
    return bool(_DOTTED.fullmatch(folder))


def _is_latest_file(file: File) -> bool:
    return file.path.upper() == LATEST
