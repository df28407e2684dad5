"""A repo on the Hub, as one model without versions."""

from collections.abc import Generator, Iterator
from copy import copy

from ...checksums.hashing import SHA256, Method
from ...contract.digest import digest
from ...contract.locations import HubLocation
from ..base import Checksum, Facts, File, Folder, RemoteSource
from ..http import client
from ..http.faults import Gone
from ..retry import Retries
from .api import Repo, token
from .weights import one_set


class HubSource(RemoteSource):
    """It is only ever listed whole, so that all of a listing is of one commit."""

    has_versions = False
    verify_first = True

    def __init__(self, location: HubLocation, retries: Retries) -> None:
        self._location, self._repo = location, Repo(location, retries)
        self._listed: tuple[str, list[File]] = "", []

    def __str__(self) -> str:
        return str(self._location)

    @property
    def key(self) -> str:
        return f"hf://{self.host}/{self._location.repo}@{self._location.revision}"

    @property
    def host(self) -> str:
        return self._repo.endpoint

    @property
    def retries(self) -> Retries:
        return self._repo.retries

    @property
    def if_missing(self) -> str:
        return "check the repo's name and its branch, tag or commit, and HF_TOKEN if it is private"

    def child(self, path: str) -> "HubSource":
        return copy(self)

    def parent(self) -> "HubSource":
        return copy(self)

    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        return iter(())

    def walk(self) -> Iterator[File]:
        try:
            listed, commit = self._listed, self._repo.commit()
            if commit != listed[0]:
                listed = self._listed = commit, self._repo.files(commit)
        except Gone:
            return iter(())
        return (file._replace(access=self._repo.access) for file in listed[1])

    def as_file(self) -> File | None:
        return None

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        return self._repo.get(file, start, end)

    def usual_choice(self, paths: list[str]) -> list[str]:
        return one_set(paths)

    def content_key(self, file: File) -> str:
        # Anyone can publish there, and SHA-1 can be made to collide.
        within = self.host if file.tag.startswith("sha256:") else self._location.repo
        return digest(self.host, within, file.size, file.tag)

    def listed_checksum(self, file: File) -> Checksum | None:
        kind, _, hashed = file.tag.partition(":")
        method = SHA256 if kind == "sha256" else Method("sha1", start=b"blob %d\0" % file.size)
        return Checksum(method, hashed, "Hub hash", certain=True)

    def facts(self) -> Facts:
        secret, origin = token()
        commit = self._listed[0] and f", which is the commit {self._listed[0]}"
        return Facts(
            f"the Hub's repo {self._location.repo} at {self._location.revision}{commit}",
            self.host,
            f"the token in {origin}" if secret else "none: there is no HF_TOKEN",
            client.proxy_for(self.host),
        )
