"""What things take on disk, known before they are written. Upper bounds, after ext4's ways."""

import os
from collections import defaultdict
from collections.abc import Iterable
from math import ceil

import psutil

from .folder import FORMAT_FILE, CacheFolder

# One name in a folder that all snapshots share, with room for the blocks being only part full.
ENTRY = 256
# A folder that outgrows its first block gets an index and two leaves at once.
_INDEXED_FOLDER_BLOCKS = 3
_EXTENTS_IN_INODE = 4


class DiskCosts:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._block = max(4096, _allocated(folder.root / FORMAT_FILE))
        self.least_budget = 16 * self._block

    def file(self, size: int) -> int:
        blocks = ceil(size / self._block)
        if blocks > _EXTENTS_IN_INODE:
            blocks += ceil(blocks / 2048)  # the extent tree, should the file lie in many pieces
        return blocks * self._block

    def folders(self, paths: Iterable[str]) -> int:
        """A folder with its subfolders, holding files at these paths."""
        entries: set[str] = set()
        name_bytes: defaultdict[str, int] = defaultdict(int)
        for path in paths:
            while path and path not in entries:
                entries.add(path)
                path, _, name = path.rpartition("/")
                name_bytes[path] += len(name.encode()) + 16
        return sum(map(self._one_folder, name_bytes.values()))

    def overhead(self, entries: int) -> int:
        """The cache folder itself. Its subfolders never shrink, so their size is measured."""
        folder, least = self._folder, _INDEXED_FOLDER_BLOCKS * self._block
        shared = [max(least, _allocated(p)) for p in (folder.blobs, folder.snapshots, folder.holds)]
        fixed = 3 * self._block + max(self._block, _allocated(folder.staging))
        return fixed + max(least * len(shared), sum(shared) - ENTRY * entries)

    def volume_size(self) -> int:
        return psutil.disk_usage(str(self._folder.root)).total

    def volume_free(self) -> int:
        return psutil.disk_usage(str(self._folder.root)).free

    def _one_folder(self, name_bytes: int) -> int:
        if name_bytes <= self._block - 64:
            return self._block
        return (_INDEXED_FOLDER_BLOCKS + ceil(2.1 * name_bytes / self._block)) * self._block


def _allocated(path: os.PathLike[str]) -> int:
    try:
        return os.stat(path).st_blocks * 512
    except FileNotFoundError:  # The cache folder has been deleted, and is yet to be restored.
        return 0
