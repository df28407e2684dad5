import io
import stat
import tarfile
import zipfile
from typing import NamedTuple


class Program(NamedTuple):
    data: bytes


class Link(NamedTuple):
    target: str
    kind: bytes = tarfile.SYMTYPE


def tar(entries, mode="w:gz"):
    """An entry is bytes, a Program, a Link, or None for a folder."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, entry in entries.items():
            info, data = tarfile.TarInfo(name), b""
            if isinstance(entry, Link):
                info.type, info.linkname = entry.kind, entry.target
            elif entry is None:
                info.type = tarfile.DIRTYPE
            elif isinstance(entry, Program):
                info.mode, data = 0o4755, entry.data
            else:
                data = entry
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, entry in entries.items():
            mode, data = 0o644, entry
            if isinstance(entry, Link):
                mode, data = stat.S_IFLNK | 0o777, entry.target
            elif entry is None:
                name, data = f"{name}/", b""
            elif isinstance(entry, Program):
                mode, data = 0o755, entry.data
            info = zipfile.ZipInfo(name)
            info.external_attr = mode << 16
            archive.writestr(info, data, method)
    return packed.getvalue()
