"""The files of one version: in a bucket, on this machine, or behind the server's proxy."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from ...contract.digest import digest
from ...contract.errors import BadRequest, InvalidModel, UpstreamDenied, UpstreamError
from ...contract.locations import BucketLocation, LocalLocation, Location, parse_location
from ..base import Access, Checksum, File, RemoteSource, Source
from ..http import client
from ..http.faults import changed
from .server import Server

_PROXY = "/api/2.0/mlflow-artifacts/artifacts"
# In front of a bucket, the proxy copies a whole file before it sends the first byte.
_PROXY_PATIENCE = 60
_MAX_DEPTH = 32
_ON_AZURE = re.compile(r"(?:wasbs|abfss)://([^@/]+)@([^/]+)(/.*)?")
# Credentials go to the host that the registry names, so it has to be one of Microsoft's.
_AZURE_ACCOUNT = re.compile(
    r"([a-z0-9]+)\.(?:privatelink\.)?(?:blob|dfs)"
    r"(\.core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net))"
)


class Artifacts(ABC):
    """Paths are relative to the version. A file's tag begins with its content key."""

    @abstractmethod
    def walk(self) -> Iterator[File]: ...

    @abstractmethod
    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]: ...

    def checksum(self, file: File) -> Checksum | None:
        return None


class _AtSource(Artifacts):
    def __init__(self, source: Source) -> None:
        self._source = self._folder = source

    def walk(self) -> Iterator[File]:
        is_empty = True
        for file in self._source.walk():
            is_empty = False
            yield self._keyed(file)
        if is_empty and (only := self._source.as_file()):
            self._folder = self._source.parent()
            yield self._keyed(only)

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        return self._folder.read(_as_listed(file), start, end)

    def checksum(self, file: File) -> Checksum | None:
        folder = self._folder
        return folder.checksum(_as_listed(file)) if isinstance(folder, RemoteSource) else None

    def _keyed(self, file: File) -> File:
        folder = self._folder
        key = folder.content_key(file) if isinstance(folder, RemoteSource) else None
        return file._replace(tag=f"{key or digest(folder.key, file[:3])} {file.tag}")


class _Entry(Struct):
    path: str
    is_dir: bool = False
    file_size: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class _Entries(Struct):
    files: list[_Entry] = []


class _Presigned(Struct):
    url: str
    headers: dict[str, str] = {}


class _BehindProxy(Artifacts):
    """Its listing has no ETags, so files are told apart by their place and their version's age.

    Each file is read with one request, since the proxy would copy it anew for each range.
    """

    def __init__(self, server: Server, folder: str, created: int) -> None:
        self._server, self._folder, self._created = server, folder, created

    def walk(self) -> Iterator[File]:
        above, _, name = self._folder.rpartition("/")
        entries = self._entries(self._folder)
        # The address of one file lists as empty, or on some stores as holding that file.
        if [entry.name for entry in entries] in ([], [name]):
            with suppress(UpstreamDenied):
                if itself := [e for e in self._entries(above) if e.name == name and not e.is_dir]:
                    self._folder, entries = above, itself
        return self._files(entries, "")

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        server, path = self._server, f"{self._folder}/{file.path}"
        address, url = f"mlflow-artifacts:/{path}", f"{server.url}{_PROXY}/{quote(path)}"
        with ExitStack() as stack:
            try:
                answer = stack.enter_context(server.get(url, address, patience=_PROXY_PATIENCE))
            except UpstreamDenied as denial:  # It may hand out only signed addresses.
                signed = self._presigned(path, denial)
                answer = stack.enter_context(server.get(signed.url, address, signed.headers))
            if answer.headers.get("content-length", str(file.size)) != str(file.size):
                raise changed(address)
            yield from answer.body(client.piece_size(file.size))

    def _entries(self, folder: str) -> list[_Entry]:
        return self._server.ask("mlflow-artifacts/artifacts", _Entries, path=folder).files

    def _files(self, entries: list[_Entry], inside: str) -> Iterator[File]:
        if inside.count("/") > _MAX_DEPTH:
            raise InvalidModel(f"{self._folder} has folders over {_MAX_DEPTH} deep: flatten it")
        for entry in entries:
            path = inside + entry.name
            if entry.is_dir:
                below = self._entries(f"{self._folder}/{path}".strip("/"))
                yield from self._files(below, f"{path}/")
            else:
                key = digest(self._server.url, self._folder, self._created, path, entry.file_size)
                yield File(path, entry.file_size, key, Access.WHOLE)

    def _presigned(self, path: str, denial: UpstreamDenied) -> _Presigned:
        try:
            return self._server.ask(f"mlflow-artifacts/presigned/{quote(path)}", _Presigned)
        except UpstreamError:
            raise denial from None


def open_artifacts(
    uri: str, created: int, tracking: Server, open_source: Callable[[Location], Source]
) -> Artifacts:
    parts = urlsplit(uri)
    if parts.scheme == "mlflow-artifacts" or _PROXY in parts.path:
        # A host in it is that of whoever logged the files, who may have reached the server by
        # another name. Ours is the one that the operator gave.
        return _BehindProxy(tracking, parts.path.rpartition(_PROXY)[2].strip("/"), created)
    try:
        return _AtSource(open_source(_location(uri)))
    except BadRequest as error:
        raise InvalidModel(f"its files are at {parts.scheme}:, and {error}") from None


def _location(uri: str) -> Location:
    parts = urlsplit(uri)
    if azure := _ON_AZURE.fullmatch(uri):
        location = parse_location(f"az://{azure[1]}{azure[3] or ''}")
        assert isinstance(location, BucketLocation)
        account = _AZURE_ACCOUNT.fullmatch(azure[2].lower())
        return replace(location, endpoint=account and f"https://{account[1]}.blob{account[2]}")
    if parts.scheme in ("", "file"):
        return LocalLocation(Path(unquote(parts.path) if parts.scheme else uri))
    if parts.scheme not in ("s3", "gs"):
        raise BadRequest(
            "that is not read: start the server with --serve-artifacts, and log it again"
        )
    location, endpoint = parse_location(uri), os.environ.get("MLFLOW_S3_ENDPOINT_URL", "").strip()
    assert isinstance(location, BucketLocation)
    is_elsewhere = endpoint and parts.scheme == "s3"
    return replace(location, endpoint=endpoint.rstrip("/")) if is_elsewhere else location


def _as_listed(file: File) -> File:
    return file._replace(tag=file.tag.partition(" ")[2])
